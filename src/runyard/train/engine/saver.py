"""Saves checkpoints, one at a time. Training pauses while the state is copied, and a thread does the rest.

That thread makes no collective: the ranks of a divided model report their files to the leader in the draft.
Nor does it pulse, which would hide from the watchdog that training hangs.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from runyard.base.console import notice, notice_once
from runyard.base.files import sync
from runyard.base.pulse import pulse
from runyard.base.units import format_size
from runyard.store import checkpoints
from runyard.store.checkpoints import Checkpoint, StoredFile
from runyard.store.metrics import MetricsWriter
from runyard.store.remote import Mirror
from runyard.store.run import Attempt, Superseded
from runyard.train.engine import checkpoint
from runyard.train.engine.staging import Staging
from runyard.train.engine.trainer import Trainer
from runyard.train.progress import Progress
from runyard.train.weights.files import as_buffer

_POLL_SECONDS = 0.05


@dataclass
class _Draft:
    """What is left for the thread."""

    step: int
    folder: Path
    closing: contextlib.ExitStack  # on the leader, leaving it publishes the checkpoint
    sealed: dict[str, StoredFile]
    copies: Mapping[str, list[Tensor]]
    awaited: list[str]  # other ranks' files


class _Abandoned(Exception):
    """The run has failed, so the other ranks' files may never come."""


class Saver:
    """Every rank has one, and calls `save` and `wait` at the same steps."""

    def __init__(
        self, attempt: Attempt, trainer: Trainer, metrics: MetricsWriter | None, mirror: Mirror | None
    ) -> None:
        self._attempt, self._trainer, self._metrics, self._mirror = attempt, trainer, metrics, mirror
        self._layout = layout = trainer.layout
        reserved = attempt.request().job.resources.memory
        self._staging = Staging(trainer.hardware.device, reserved, is_alone=not layout.is_divided)
        # A user's may read the model, which must then be at the checkpoint's step.
        self._may_go_on = trainer.recipe.write_output.__module__.startswith("runyard.")
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._is_pending = False  # alike on all ranks, whichever has finished
        self._is_closing = threading.Event()
        self._pieces_written = 0

    def save(self, progress: Progress, score: float | None, *, is_last: bool) -> None:
        """The last of an attempt needs no copy, and is whole on return."""
        self.wait()
        pulse("save")
        goes_on = self._may_go_on and not is_last
        self._is_pending = True
        if self._layout.is_leader or self._layout.is_divided:
            draft = self._begin(progress, score, may_copy=goes_on)
            self._thread = threading.Thread(target=self._complete, args=(draft,), name="saver", daemon=True)
            self._thread.start()
        elif self._trainer.hardware.device == "xla":
            checkpoint.assist(self._trainer)
        if not goes_on:
            self.wait()

    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def check(self) -> None:
        """If the thread has ended, raise its failure or update the recipe's output. It waits for nothing."""
        if self._thread is None or self._thread.is_alive():
            return
        error, self._thread, self._error = self._error, None, None
        if error is not None:
            raise error
        if self._layout.is_leader:
            self._trainer.recipe.write_output(self._attempt.run)

    def wait(self) -> None:
        """Until the checkpoint is whole, and those that it replaces are gone."""
        if not self._is_pending:
            return
        world = self._layout.world
        if self._layout.is_divided:  # a rank that has failed ends this collective, and would never report
            if not self._layout.is_leader:
                self._join()
            pulse("save")
            world.gather(None)
        world.from_first(self._join)
        self._is_pending = False

    def _join(self) -> None:
        """Wait for this rank's thread, without a collective."""
        pulsed_at = None
        while self._thread is not None and self._thread.is_alive():
            if pulsed_at != self._pieces_written:
                pulsed_at = self._pieces_written
                pulse("save")
            self._thread.join(_POLL_SECONDS)
        self.check()

    def close(self) -> None:
        """A run that fails for another reason still completes the checkpoint that it had begun."""
        self._is_closing.set()
        try:
            self._join()
        except (_Abandoned, Superseded):
            pass
        except Exception as error:  # the first failure is the one to report
            notice(f"warning: {error}")

    def _begin(self, progress: Progress, score: float | None, *, may_copy: bool) -> _Draft:
        """All that reads the trainer or the recipe."""
        step, sealed = progress.step, dict[str, StoredFile]()
        with contextlib.ExitStack() as closing:
            folder = closing.enter_context(
                checkpoints.publishing(self._attempt, step, score, sealed)
                if self._layout.is_leader
                else checkpoints.contributing(self._attempt, step)
            )
            files, awaited = checkpoint.begin(folder, self._trainer, progress)
            size = sum(file.size for file in files.values())
            is_copied = may_copy and self._staging.reserve(size)
            if may_copy and not is_copied:
                notice_once(
                    f"There is no memory to spare for a copy of the training state ({format_size(size)}), "
                    "so training waits while checkpoints are written."
                )
            copies = {}
            for name, file in files.items():
                if not file.size:
                    list(file.pieces)
                elif is_copied:
                    copies[name] = self._staging.copy(_pulsing(file.pieces))
                else:
                    sealed[name] = self._write(folder / name, _pulsing(file.pieces))
            return _Draft(step, folder, closing.pop_all(), sealed, copies, awaited)

    def _write(self, path: Path, pieces: Iterable[Tensor]) -> StoredFile:
        def buffers() -> Iterator[memoryview]:
            for piece in pieces:
                yield as_buffer(piece)
                self._pieces_written += 1

        return checkpoints.write_file(path, buffers())

    # In the thread

    def _complete(self, draft: _Draft) -> None:
        try:
            with draft.closing:
                for name, pieces in draft.copies.items():
                    draft.sealed[name] = self._write(draft.folder / name, pieces)
                self._staging.rest()
                for name, stored in draft.sealed.items():
                    sync(draft.folder / name)
                    if not self._layout.is_leader:
                        checkpoints.report_file(draft.folder / name, stored)
                if self._metrics:
                    self._metrics.sync()
                for name in draft.awaited:
                    draft.sealed[name] = self._reported(draft.folder / name)
            if self._layout.is_leader:
                self._follow(draft.step)
        except BaseException as error:  # `check` raises it in the training thread
            # A leader that fails removes the draft, and it knows why.
            is_echo = isinstance(error.__cause__, FileNotFoundError) and not self._layout.is_leader
            if not is_echo:
                self._error = error

    def _reported(self, path: Path) -> StoredFile:
        is_last_look = False
        while (stored := checkpoints.take_report(path)) is None:
            if is_last_look:
                raise _Abandoned
            self._attempt.ensure_newest()
            is_last_look = self._is_closing.wait(_POLL_SECONDS)
        return stored

    def _follow(self, step: int) -> None:
        if self._mirror:
            self._mirror.upload(Checkpoint(checkpoints.folder_for(self._attempt.path, step), step))
        checkpoints.prune(self._attempt, self._trainer.recipe.config.train.keep_checkpoints)


def _pulsing(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    for piece in pieces:
        pulse("save")
        yield piece

"""Uploads a run's checkpoints from a thread, so that training never waits for the network."""

import shutil
import threading
import time

from runyard.base.console import notice
from runyard.base.errors import RunyardError
from runyard.base.files import link_or_copy
from runyard.base.storage import StorageError
from runyard.store.checkpoints import Checkpoint
from runyard.store.remote.folder import RemoteFolder
from runyard.store.remote.upload import Writer
from runyard.store.run import Attempt, Superseded

_PINS = "uploading"
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 60.0


class Mirror:
    """Claims `url` for the attempt when made. Call `upload` after each checkpoint, and `finish` at the end.

    When checkpoints come faster than they can be sent, the newest replaces the one that is waiting.
    """

    def __init__(self, attempt: Attempt, url: str, keep: int, *, poll_seconds: float = 60.0) -> None:
        self._writer = Writer(RemoteFolder(url), attempt)
        self._keep = keep
        self._poll_seconds = poll_seconds
        self._pins = attempt.path / _PINS
        for earlier in attempt.run.attempts():  # a killed attempt leaves its links behind
            shutil.rmtree(earlier.path / _PINS, ignore_errors=True)

        self._changed = threading.Condition()
        self._waiting: Checkpoint | None = None
        self._offered_step: int | None = None
        self._uploaded_step: int | None = None
        self._patience: float | None = None  # set by `finish`
        self._problem = ""  # the latest failure, until something succeeds
        self._error: Exception | None = None  # what ended the thread
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def upload(self, checkpoint: Checkpoint) -> None:
        """Call before pruning the run: hard links then keep the files until they have been sent."""
        self.check()
        if checkpoint.step == self._offered_step:
            return
        pinned = Checkpoint(self._pins / checkpoint.path.name, checkpoint.step)
        shutil.copytree(checkpoint.path, pinned.path, copy_function=link_or_copy)
        with self._changed:
            skipped, self._waiting, self._offered_step = self._waiting, pinned, checkpoint.step
            self._changed.notify()
        _unpin(skipped)

    def check(self) -> None:
        """Raise `Superseded` if the run has been continued elsewhere. This is cheap enough for every step."""
        if isinstance(self._error, Superseded):
            raise self._error

    def finish(self, *, patience: float = 300.0, timeout: float | None = None) -> None:
        """Wait until the newest checkpoint and all metrics have arrived, or raise saying what is missing.

        Failures are retried for `patience` seconds. `timeout` also limits a transfer that is going well.
        """
        with self._changed:
            self._patience = patience
            self._changed.notify()
        self._thread.join(timeout)
        self.check()
        if self._thread.is_alive() or self._error:
            missing = f"the checkpoint at step {self._offered_step}"
            if self._uploaded_step == self._offered_step:
                missing = "the last metrics"
            cause = str(self._error or self._problem or "the time ran out.")
            run = self._writer.attempt.run
            raise RunyardError(
                f"{missing} did not reach {self._writer.folder.url}: {cause} "
                f"Everything is safe in {run.folder}, and `runyard resume {run.id}` sends it again."
            ) from self._error

    def _work(self) -> None:
        try:
            self._send_until_finished()
        except Exception as error:  # `check` or `finish` raises it where the trainer can see it
            self._error = error
            if self._patience is None and not isinstance(error, Superseded):
                notice(f"warning: nothing more will be sent to {self._writer.folder.url}: {error}")

    def _send_until_finished(self) -> None:
        current: Checkpoint | None = None
        pause = self._poll_seconds
        deadline: float | None = None  # set once something fails after `finish`
        while True:
            current, patience = self._next(current, pause, ends_early=deadline is None)
            try:
                if current:
                    self._send(current)
                    current = None
                elif patience is not None:
                    self._writer.put_records()
                    return
                else:
                    self._writer.ensure_newest()
            except StorageError as error:
                pause = min(pause * 2, _LONGEST_RETRY_SECONDS) if self._problem else _FIRST_RETRY_SECONDS
                if patience is not None:
                    deadline = deadline or time.monotonic() + patience
                    if (pause := min(pause, deadline - time.monotonic())) <= 0:
                        raise
                if not self._problem:
                    notice(f"warning: {error} Checkpoints are safe on this machine; trying again.")
                self._problem = str(error)
            else:
                if self._problem:
                    notice(f"{self._writer.folder.url} answers again.")
                self._problem, pause, deadline = "", self._poll_seconds, None

    def _next(
        self, current: Checkpoint | None, pause: float, ends_early: bool
    ) -> tuple[Checkpoint | None, float | None]:
        """Wait, then give the checkpoint to send and, once `finish` has been called, its patience."""
        with self._changed:
            self._changed.wait_for(
                lambda: ends_early and (self._waiting or self._patience is not None), pause
            )
            newer, self._waiting, patience = self._waiting, None, self._patience
        if newer:
            _unpin(current)
        return newer or current, patience

    def _send(self, checkpoint: Checkpoint) -> None:
        self._writer.put_checkpoint(checkpoint)
        self._uploaded_step = checkpoint.step
        _unpin(checkpoint)
        try:
            self._writer.prune(self._keep)
        except StorageError as error:  # some buckets forbid deleting, which loses nothing
            notice(f"warning: older checkpoints could not be removed from the bucket yet: {error}")


def _unpin(checkpoint: Checkpoint | None) -> None:
    if checkpoint:
        shutil.rmtree(checkpoint.path, ignore_errors=True)

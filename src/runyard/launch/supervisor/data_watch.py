"""Finds the data that changed between a job's submission and its start, without holding the job up."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from runyard.base.places import cache_dir
from runyard.base.units import first_few
from runyard.launch.project.changed_data import look_for_changes
from runyard.launch.project.products import needed_files
from runyard.launch.project.workspace import shared_paths
from runyard.launch.supervisor.provenance import moved_inputs
from runyard.store import records
from runyard.store.run import Attempt
from runyard.store.snapshots import Snapshots

_BEFORE_THE_START = 2000  # files; the others are looked at while the job runs
_PATIENCE_SECONDS = 5.0  # after a job that was quicker than the look


class DataWatch:
    """The job reads its inputs, and what its snapshot left out, as they are now."""

    def __init__(self, attempt: Attempt, say: Callable[[str], None]) -> None:
        self._attempt, self._say = attempt, say
        self.needs: dict[int, str] = {}
        self._changed: list[str] = []
        self._said = 0
        self._moved: dict[str, str] = {}
        self._thread: threading.Thread | None = None

    def begin(self) -> None:
        self.needs = needed_files(self._attempt.run)
        steps = self._steps()
        first = list(itertools.islice(steps, _BEFORE_THE_START))
        self._changed += filter(None, first)
        self._tell()
        if len(first) == _BEFORE_THE_START or self._attempt.request().job.inputs:
            records.write(self._attempt.data_checked_path, False)  # which a kill then leaves
            self._thread = threading.Thread(target=self._go_on, args=(steps,), daemon=True)
            self._thread.start()

    def finish(self) -> dict[str, str]:
        """Returns the inputs that were not as recorded, at the start or the end."""
        at_the_end = moved_inputs(self._attempt)
        if self._thread is not None:
            self._thread.join(_PATIENCE_SECONDS)
        with contextlib.suppress(OSError):  # the outcome matters more, and may yet fit on a full disk
            self._tell()
        both = {key: f"{old}, then {at_the_end.get(key, 'back')}" for key, old in self._moved.items()}
        return at_the_end | {key: both[key] for key, old in self._moved.items() if old != at_the_end.get(key)}

    def _steps(self) -> Iterator[str | None]:
        request, home = self._attempt.request(), self._attempt.run.path.parent
        if request.code is None or request.code.snapshot is None:
            return iter(())
        skipped = {str(home), str(cache_dir()), *shared_paths(request.job)}
        snapshot = Snapshots(home).read(request.code.snapshot)
        return look_for_changes((request.submitted, time.time()), snapshot, Path(request.code.root), skipped)

    def _go_on(self, steps: Iterator[str | None]) -> None:
        self._moved = moved_inputs(self._attempt)
        self._changed += filter(None, steps)
        with contextlib.suppress(OSError):
            if self._changed:
                records.write(self._attempt.changed_data_path, sorted(self._changed))
            records.write(self._attempt.data_checked_path, True)

    def _tell(self) -> None:
        if new := sorted(self._changed[self._said :]):
            self._said += len(new)
            records.write(self._attempt.changed_data_path, sorted(self._changed))
            self._say(f"warning: {first_few(new)} changed after submission, and the job reads today's.")

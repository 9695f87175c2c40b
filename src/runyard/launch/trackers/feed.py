"""Feeds trackers from a run folder. One that fails is dropped, and the others go on."""

import math
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.launch.trackers import Report, Tracker, open_tracker
from runyard.store.metrics import TIME, AttemptReader, Row, by_step, counted_rows
from runyard.store.privacy import secret_check
from runyard.store.run import Attempt, Run
from runyard.store.samples import samples
from runyard.store.status import LIVE, SETTLED


class Mirrors:
    def __init__(self, run: Run, names: Sequence[str]) -> None:
        self.problems: dict[str, str] = {}
        self._run = run
        self._shown: set[Path] = set()
        self._open: dict[str, Tracker] = {}
        for name in names:
            try:
                self._check(name, run.path / "run.json")
                self._open[name] = open_tracker(name, run)
            except Exception as error:
                self._drop(name, error)

    def send(self, rows: Iterable[Row]) -> None:
        """Also sends the samples that are new."""
        for row in rows:
            step, written = row.pop("step"), row.pop(TIME, None) or time.time()
            self._each(
                "log", step, {name: value for name, value in row.items() if value is not None}, written
            )
        for sample in samples(self._run):
            if sample.path not in self._shown:
                self._shown.add(sample.path)
                for name in list(self._open):
                    try:
                        self._check(name, sample.path)
                    except (UserError, OSError) as error:
                        self._drop(name, error)
                self._each("show", sample)
        self._each("flush")

    def close(self, failed: bool) -> dict[str, str]:
        """Where each whole copy is."""
        return self._each("close", failed)

    def _check(self, name: str, path: Path) -> None:
        if name != "tensorboard":  # whose files stay in the run's folder
            check = secret_check([self._run])
            check.file(path)
            check.refuse_any("the upload stopped")

    def _each(self, method: str, *arguments: object) -> dict[str, Any]:
        results = {}
        for name, tracker in list(self._open.items()):
            try:
                results[name] = getattr(tracker, method)(*arguments)
            except Exception as error:
                self._drop(name, error)
        return results

    def _drop(self, name: str, error: Exception) -> None:
        self._open.pop(name, None)
        said = traceback.format_exception_only(error)[-1].splitlines()[0].rstrip(".")
        self.problems[name] = f"{name} failed: {said}"


def follow(attempt: Attempt, names: Sequence[str], wait_for_end: Callable[[], str | None]) -> Report:
    """Mirror a run while this attempt goes on. `wait_for_end` pauses, or gives the final status."""
    reader = AttemptReader(attempt, timed=True)

    def new_rows() -> list[Row]:
        return list(reader.read())

    # Only an attempt's first row settles which rows of the earlier ones still count.
    ended, rows = None, new_rows()
    while not rows and not ended:
        ended = wait_for_end()
        rows = new_rows()
    first = min((row["step"] for row in rows), default=math.inf)
    earlier = [row for row in counted_rows(attempt.run, timed=True) if row["step"] <= first]
    mirrors = Mirrors(attempt.run, names)
    mirrors.send(by_step([*earlier, *rows, *new_rows()]))
    while not ended:
        ended = wait_for_end()
        mirrors.send(by_step(new_rows()))
    return Report(
        list(mirrors.close(failed=ended not in (*SETTLED, *LIVE)).values()), list(mirrors.problems.values())
    )

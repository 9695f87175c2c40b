"""A home as the page reads it: what has been read is kept, and shared among the server's threads.

An ended run is read once, and after that only its folder's stamp is checked. Of metrics only the new bytes
are read, and up to 20 million points stay in memory.
"""

import contextlib
import copy
import functools
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from runyard.base.errors import UserError
from runyard.diagnose import diagnose_attempt, diagnose_run
from runyard.spec.goals import Goal
from runyard.spec.secrets import Secrets
from runyard.store.home import Home
from runyard.store.metrics import LastValues
from runyard.store.privacy import secret_check
from runyard.store.query.live import Followed, Follower
from runyard.store.query.results import Results, read_results
from runyard.store.records import DamagedRecord, Values
from runyard.store.run import Run
from runyard.store.status import LIVE, Summary, attempt_state
from runyard.store.sweeps import Sweep
from runyard.ui.chart import Curves, Options
from runyard.ui.containment import check_contained, check_for_values, check_path
from runyard.ui.curve_data import curves_csv
from runyard.ui.curves import curves, recorded_points
from runyard.ui.file_view import Files, own_files
from runyard.ui.log_lines import LineIndex
from runyard.ui.series import Series, SeriesCache

_REDIAGNOSE_SECONDS = 30
_RELIST_SECONDS = 10


class NotThere(UserError):
    pass


class _ContainedValues(LastValues):
    def __call__(self, run: Run) -> Values:
        check_contained(run)
        return super().__call__(run)


class Reader:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._follower, self._following = Follower(_ContainedValues), threading.Lock()
        self._cache, self._caching = SeriesCache(), threading.Lock()
        self._indexes: dict[Path, LineIndex] = {}
        # Each takes a version, which decides when it is read again.
        self._diagnosis = functools.lru_cache(256)(lambda number, _: _diagnosis(self.summary(number)))
        self._files = functools.lru_cache(4)(lambda number, _: own_files(self.run(number)))
        self._secrets = functools.lru_cache(32)(lambda folder, _: secret_check([Run(folder)]).known)

    def look(self, runs: Sequence[Run] | None = None) -> list[Followed]:
        """These runs, or all."""
        runs, refused = self.home.runs() if runs is None else runs, self._links_out()
        with self._following:
            found = self._follower.look(run for run in runs if run.id not in refused)
        found += [refused[run.id] for run in runs if run.id in refused]
        return found

    def summaries(self, runs: Sequence[Run] | None = None) -> dict[int, Summary]:
        return {one.run.id: one.summary for one in self.look(runs) if one.summary}

    def run(self, number: int) -> Run:
        if (run := self.home.numbered(number)) is None:
            raise NotThere(f"there is no run {number}.")
        check_contained(run)
        return run

    def summary(self, number: int) -> Summary:
        found = self.look([self.run(number)])
        if not found or found[0].summary is None:
            raise DamagedRecord(found[0].damage) if found else NotThere(f"there is no run {number}.")
        return found[0].summary

    def results(
        self,
        runs: Sequence[Run],
        at: str | None,
        *,
        metrics: Sequence[str] = (),
        goals: Mapping[str, Goal] | None = None,
        sweep: Sweep | None = None,
    ) -> Results:
        summaries, rules = list(self.summaries(runs).values()), sweep.record() if sweep else None
        check_for_values(summaries, at, rules)
        return read_results(summaries, at, metrics=metrics, goals=goals, sweep=rules)

    def diagnosis(self, number: int) -> dict[str, Any]:
        """It takes reading the logs, so it is kept: until the run's state changes, or a while if it runs."""
        summary = self.summary(number)
        period = summary.state.status == "running" and time.monotonic() // _REDIAGNOSE_SECONDS
        return self._diagnosis(number, repr((summary.state._replace(seconds=None), period)))

    def files(self, number: int) -> Files:
        """Kept for a moment, since each picture of a gallery asks."""
        state = self.summary(number).state
        return self._files(number, (state.status, time.monotonic() // _RELIST_SECONDS))

    def secrets(self, run: Run) -> Secrets:
        return self._secrets(run.folder, time.monotonic() // _RELIST_SECONDS)

    def line_index(self, path: Path, file: BinaryIO) -> LineIndex:
        index = copy.deepcopy(self._indexes.get(path)) or LineIndex()  # another thread may be using it
        index.advance(file)
        self._indexes[path] = index
        return index

    def curves(self, runs: Sequence[Run], options: Options) -> Curves:
        with self._caching:
            return curves(self.home, runs, options, self._cache)

    def curves_csv(self, found: Curves, labels: list[str], options: Options) -> Iterator[str]:
        with self._caching:
            return curves_csv(recorded_points(self.home, found, options, self._cache), labels, found.axis)

    @contextlib.contextmanager
    def series(self, run: Run) -> Iterator[Series]:
        with self._caching:
            yield self._cache.get(run)

    def _links_out(self) -> dict[int, Followed]:
        refused = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.home.path) as entries:
            for run in (Run(entry) for entry in entries if entry.is_symlink() and entry.name.isdecimal()):
                try:
                    check_path(run.path, self.home.path)
                except DamagedRecord as error:
                    refused[run.id] = Followed(run, str(error))
        return refused


def _diagnosis(summary: Summary) -> dict[str, Any]:
    """A retry does not hide the error that led to it."""
    found, earlier = diagnose_run(summary.run), None
    if summary.state.status in LIVE or not found.findings:
        before = [attempt for attempt in summary.run.attempts()[:-1] if attempt.number]
        failed = [attempt for attempt in before if attempt_state(attempt).status == "failed"]
        if failed:
            earlier = {"attempt": failed[-1].number, "findings": diagnose_attempt(failed[-1])}
    return {**msgspec.structs.asdict(found), "earlier": earlier}

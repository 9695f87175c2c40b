"""A home as the page reads it: what has been read is kept, and shared among the server's threads."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence

from runyard.base.errors import UserError
from runyard.diagnose import Diagnosis, diagnose_run
from runyard.store.home import Home
from runyard.store.metrics import LastValues
from runyard.store.query.live import Followed, Follower
from runyard.store.records import DamagedRecord, Values
from runyard.store.run import Run
from runyard.store.status import Summary
from runyard.ui.chart import Curves, Options
from runyard.ui.containment import check_contained, check_path
from runyard.ui.curves import curves
from runyard.ui.series import Series, SeriesCache

_REDIAGNOSE_SECONDS = 30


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
        self._diagnoses: dict[int, tuple[object, Diagnosis]] = {}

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

    def diagnosis(self, number: int) -> Diagnosis:
        """It takes reading the logs, so it is kept: until the run's state changes, or a while if it runs."""
        summary = self.summary(number)
        period = summary.state.status == "running" and time.monotonic() // _REDIAGNOSE_SECONDS
        version = summary.state._replace(seconds=None), period
        if number not in self._diagnoses or self._diagnoses[number][0] != version:
            self._diagnoses[number] = version, diagnose_run(summary.run)
        return self._diagnoses[number][1]

    def curves(self, runs: Sequence[Run], options: Options) -> Curves:
        with self._caching:
            return curves(self.home, runs, options, self._cache)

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

"""Summaries of many runs, kept up to date by reading only what has changed."""

import functools
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from runyard.store.metrics import LastValues
from runyard.store.query.describe import settings_of
from runyard.store.records import DamagedRecord
from runyard.store.run import Attempt, Run
from runyard.store.status import Summary, summarize

_COARSEST_CLOCK_SECONDS = 2  # a folder that changed this recently may change again and keep its stamp


class Followed:
    """One run as it was last seen: its summary, or why it has none."""

    def __init__(self, run: Run, damage: str | None = None) -> None:
        self.run = run
        self.summary: Summary | None = None
        self.damage = damage
        self._stamp: tuple[int, int] | None = None  # of the folder, once nothing else can change
        self._last_values: LastValues | None = None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.summary) if self.summary else {}

    def refresh(self, new_reader: Callable[[], LastValues]) -> None:
        """An ended run changes only by a new attempt, record or labels, which all touch its folder."""
        try:
            folder = os.stat(self.run.folder)
            if self._stamp == (stamp := (folder.st_ino, folder.st_ctime_ns)):
                return
            self._stamp = None
            self._last_values = self._last_values or new_reader()
            self.summary, self.damage = summarize(self.run, self._last_values), None
            if self.summary.state.outcome and time.time() - folder.st_ctime > _COARSEST_CLOCK_SECONDS:
                self._stamp, self._last_values = stamp, None
        except (DamagedRecord, OSError) as error:
            is_run = os.path.exists(Attempt(self.run, 1).folder) or os.path.exists(self.run.path / "run.json")
            self.summary, self.damage = None, str(error) if is_run else None
        self.__dict__.pop("settings", None)


class Follower:
    def __init__(self, new_reader: Callable[[], LastValues] = LastValues) -> None:
        self._new_reader = new_reader
        self._known: dict[int, Followed] = {}

    def look(self, runs: Iterable[Run]) -> list[Followed]:
        """The runs as they are now, without those that have been removed."""
        found = []
        for run in runs:
            if (followed := self._known.get(run.id)) is None:
                followed = self._known[run.id] = Followed(run)
            followed.refresh(self._new_reader)
            if followed.summary or followed.damage:
                found.append(followed)
        return found

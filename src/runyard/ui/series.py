"""A run's metrics as curves over steps, time or tokens, joined across its attempts."""

import math
from typing import Literal

import numpy as np

from runyard.store.metrics import FILES, step_limits
from runyard.store.run import Attempt, Run
from runyard.store.sources import Sources
from runyard.ui.columns import Columns, Floats, Points
from runyard.ui.containment import check_contained

Axis = Literal["step", "time", "tokens"]
TOKENS = "tokens"

_MOST_POINTS = 20_000_000  # kept in memory, at up to 48 bytes each


class Series:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._files: dict[int, list[Columns]] = {}  # by attempt
        self._sources: dict[int, Sources] = {}
        self._attempts: list[tuple[Attempt, float]] = []  # each with the last step that counts
        self._version: object = None
        self._joined: dict[str, Points] = {}
        self._clocks: dict[int, float] = {}

    @property
    def size(self) -> int:
        return sum(file.size for files in self._files.values() for file in files)

    def refresh(self) -> None:
        attempts = self.run.attempts()
        for attempt in attempts:
            files = self._files.setdefault(attempt.number, [Columns(attempt.path / name) for name in FILES])
            for file in files:
                file.advance()
            self._sources[attempt.number] = self._sources.get(attempt.number) or Sources(attempt)
            self._sources[attempt.number].refresh()
        limits = step_limits(attempts, self._first_step)
        sizes = [file.bytes_read for files in self._files.values() for file in files]
        version = limits, sizes, [sources.bytes_read for sources in self._sources.values()]
        if version != self._version:
            self._version, self._attempts = version, list(zip(attempts, limits, strict=True))
            self._joined, self._clocks = {}, self._clock_offsets()

    def names(self) -> list[str]:
        counted = (attempt for attempt, limit in self._attempts if limit > -math.inf)
        return list(dict.fromkeys(name for attempt in counted for _, name in self._columns(attempt)))

    def points(self, name: str) -> Points:
        """One point a step, in order. Times are seconds of running, without waits or work that was redone."""
        if name not in self._joined:
            parts = [
                points._replace(times=points.times + self._clocks[attempt.number])
                for attempt, limit in self._attempts
                for points in self._counted(attempt, limit, name)
            ]
            points = Points.joined(parts) if parts else Points(np.empty(0), np.empty(0), np.empty(0))
            if (np.diff(points.steps) <= 0).any():  # of several reports at one step, the last counts
                _, from_end = np.unique(points.steps[::-1], return_index=True)
                points = points.where(len(points.steps) - 1 - from_end)
            self._joined[name] = points
        return self._joined[name]

    def along(self, axis: Axis, points: Points) -> Floats:
        """Where the points lie on an axis; NaN where the run did not record it."""
        if axis != TOKENS:
            return points.steps if axis == "step" else points.times
        counts = self.points(TOKENS)
        if not len(counts.steps):
            return np.full(len(points.steps), np.nan)
        if counts.steps[0] > 0:  # an evaluation can come before the first count
            counts = Points.joined([Points(np.zeros(1), np.zeros(1), np.zeros(1)), counts])
        return np.interp(points.steps, counts.steps, counts.values, right=np.nan)

    def seconds_at(self, step: float) -> float:
        """The running time of the last report up to a step."""
        reports = (points.times[points.steps <= step] for points in map(self.points, self.names()))
        return max((float(np.fmax.reduce(times, initial=0)) for times in reports), default=0.0)

    def _columns(self, attempt: Attempt) -> list[tuple[Columns, str]]:
        """Each file's names, without those that a better source gives."""
        sources, files = self._sources[attempt.number], zip(FILES, self._files[attempt.number], strict=True)
        return [(file, name) for kind, file in files for name in file.names() if sources.counts(kind, name)]

    def _first_step(self, attempt: Attempt) -> float:
        return min((file.points(name).steps.min() for file, name in self._columns(attempt)), default=math.inf)

    def _counted(self, attempt: Attempt, limit: float, name: str) -> list[Points]:
        sources, files = self._sources[attempt.number], zip(FILES, self._files[attempt.number], strict=True)
        found = [
            file.points(name) for kind, file in files if name in file.names() and sources.counts(kind, name)
        ]
        return found if limit == math.inf else [points.where(points.steps <= limit) for points in found]

    def _clock_offsets(self) -> dict[int, float]:
        """What turns each attempt's Unix times into running time."""
        offsets, elapsed = {}, 0.0
        for attempt, limit in self._attempts:
            start = attempt.start()
            offsets[attempt.number] = elapsed - start.time if start else math.nan
            if start and attempt is not self._attempts[-1][0]:
                names = {name for file in self._files[attempt.number] for name in file.names()}
                times = [points.times for name in names for points in self._counted(attempt, limit, name)]
                ends = (float(np.fmax.reduce(some, initial=start.time)) for some in times)
                elapsed += max(ends, default=start.time) - start.time
        return offsets


class SeriesCache:
    """Keeps the runs that were drawn last, so that drawing them again reads only their new rows."""

    def __init__(self) -> None:
        self._kept: dict[int, Series] = {}

    def get(self, run: Run) -> Series:
        check_contained(run)
        series = self._kept.pop(run.id, None) or Series(run)
        before = series.size
        series.refresh()
        if series.size > before:
            spare = _MOST_POINTS - series.size - sum(kept.size for kept in self._kept.values())
            while spare < 0 and self._kept:
                spare += self._kept.pop(next(iter(self._kept))).size
        self._kept[run.id] = series
        return series

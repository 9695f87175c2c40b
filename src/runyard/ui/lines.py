"""The lines of a chart: a run's, a fork's that branches from its parent's, or the mean of seeds."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from runyard.store.home import Home
from runyard.store.records import DamagedRecord
from runyard.store.run import Run
from runyard.store.status import Summary
from runyard.ui.chart import Band, Chart, Line, Options, Trace
from runyard.ui.columns import Floats
from runyard.ui.curve_data import Recorded
from runyard.ui.downsample import extremes, slice_starts, smoothed
from runyard.ui.series import Series, SeriesCache

LARGEST = 1e100  # sums, ranges and the margins of a log scale overflow well before the largest float

_MOST_GAPS = 12


class _Curve(NamedTuple):
    """A run's whole curve. A fork's begins with what it inherited."""

    steps: Floats
    x: Floats
    y: Floats
    inherited: int = 0  # points


class Drawing:
    def __init__(
        self, home: Home, cache: SeriesCache, chosen: dict[int, Series], options: Options, slices: int
    ) -> None:
        self._home, self._cache, self._options, self._slices = home, cache, options, slices
        self._chosen, self._series = set(chosen), dict(chosen)
        self.unplaced: set[int] = set()  # runs that did not record the axis
        self.counts: dict[int, dict[str, int]] = {}  # by entry and metric, the runs that make its line
        self.is_capped = False  # whether any value was beyond the largest

    def chart(self, metric: str, groups: list[list[Summary]]) -> Chart:
        lines = (self._line(entry, group, metric) for entry, group in enumerate(groups))
        return Chart(metric, [line for line in lines if line is not None])

    def recorded(self, metric: str, entry: int, run: Run) -> Recorded:
        curve, (low, high) = self._whole(run, metric)[0], self._options.span
        kept = (low <= curve.x) & (curve.x <= high)
        return Recorded(metric, entry, run.id, curve.steps[kept], curve.x[kept], curve.y[kept])

    def _line(self, entry: int, group: list[Summary], metric: str) -> Line | None:
        members = [self._placed(summary.run, metric) for summary in group]
        if not (members := [curve for curve in members if len(curve.x) > curve.inherited]):
            return None
        self.counts.setdefault(entry, {})[metric] = len(members)
        longest = max(members, key=lambda curve: curve.x[-1])
        x, y = self._within(longest.x, longest.y)
        gaps = np.concatenate([curve.x[np.isnan(curve.y)] for curve in members])
        gaps, _ = self._within(*[np.unique(gaps)] * 2)
        line = Line(entry=entry, trace=Trace([], []), gaps=gaps[:: len(gaps) // _MOST_GAPS + 1].tolist())
        if len(members) > 1 and len(x):
            y, line.band = self._mean(x, members)
        line.trace, line.raw = self._traces(x, y)
        if longest.inherited and (parent := group[0].record.parent):
            _branch(line, float(longest.x[longest.inherited - 1]), has_trunk=parent.id not in self._chosen)
        return line

    def _placed(self, run: Run, metric: str) -> _Curve:
        curve, _ = self._whole(run, metric)
        if (is_unplaced := np.isnan(curve.x)).any():
            if is_unplaced[curve.inherited :].all() and len(curve.x) > curve.inherited:
                self.unplaced.add(run.id)
            inherited = int((~is_unplaced[: curve.inherited]).sum())
            curve = _Curve(curve.steps[~is_unplaced], curve.x[~is_unplaced], curve.y[~is_unplaced], inherited)
        if (np.abs(curve.y) > LARGEST).any():
            curve, self.is_capped = curve._replace(y=curve.y.clip(-LARGEST, LARGEST)), True
        return curve._replace(x=np.maximum.accumulate(curve.x))  # a clock can be set back

    def _whole(self, run: Run, metric: str, visited: tuple[int, ...] = ()) -> tuple[_Curve, float]:
        """Also gives the running time that the run inherited."""
        if run.id not in self._series:
            self._series[run.id] = self._cache.get(run)
        series, axis = self._series[run.id], self._options.axis
        points = series.points(metric)
        own = _Curve(points.steps, series.along(axis, points), points.values)
        origin = run.record().parent
        parent = origin and origin.id not in visited and self._home.numbered(origin.id)
        if not parent or origin is None or origin.step is None:
            return own, 0.0
        try:
            before, seconds = self._whole(parent, metric, (*visited, run.id))
        except (DamagedRecord, OSError):
            return own, 0.0
        if axis == "time":
            seconds += self._series[parent.id].seconds_at(origin.step)
            own = own._replace(x=own.x + seconds)
        kept = (before.steps <= origin.step) & (before.steps < own.steps.min(initial=math.inf))
        steps, x, y = (np.concatenate([old[kept], new]) for old, new in zip(before[:3], own[:3], strict=True))
        return _Curve(steps, x, y, int(kept.sum())), seconds

    def _within(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """With a point more on each side, so that the line reaches the edges."""
        low, high = self._options.span
        if not len(x) or x[-1] < low or x[0] > high:
            return x[:0], y[:0]
        part = slice(max(np.searchsorted(x, low) - 1, 0), np.searchsorted(x, high, "right") + 1)
        return x[part], y[part]

    def _traces(self, x: Floats, y: Floats) -> tuple[Trace, Trace | None]:
        """The line to draw, and the raw one behind it if it is smoothed."""
        x, y = _finite(x, y)
        kept = extremes(x, y, self._slices)
        raw = Trace(x[kept].tolist(), y[kept].tolist())
        if self._options.smoothing * len(x) <= 1:
            return raw, None
        x, y = smoothed(x, y, self._options.smoothing, self._slices)
        return Trace(x.tolist(), y.tolist()), raw

    def _mean(self, x: Floats, members: list[_Curve]) -> tuple[Floats, Band]:
        """At each x, over the seeds that got that far."""
        total, count = np.zeros(len(x)), np.zeros(len(x))
        low, high = np.full(len(x), np.nan), np.full(len(x), np.nan)
        for curve in members:
            y = np.interp(x, curve.x, curve.y, left=np.nan, right=np.nan)
            total += np.nan_to_num(y)
            count += ~np.isnan(y)
            low, high = np.fmin(low, y), np.fmax(high, y)
        mean = total / np.where(count > 0, count, np.nan)
        x, low, high = x[count > 0], low[count > 0], high[count > 0]
        starts = slice_starts(x, self._slices)
        edges = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
        return mean, Band(x[starts].tolist(), edges[0].tolist(), edges[1].tolist())


def _branch(line: Line, at: float, *, has_trunk: bool) -> None:
    """Parts a fork's own line from what it inherited. The two were smoothed as one, and so they meet."""
    trunk, line.trace = _cut(line.trace, at)
    line.trunk = trunk if has_trunk else None
    line.raw = line.raw and _cut(line.raw, at)[1]
    line.branch = (at, line.trace.y[0]) if line.trace.x[:1] == [at] else None


def _cut(trace: Trace, at: float) -> tuple[Trace, Trace]:
    x, y = trace.x, trace.y
    end, start = bisect.bisect_left(x, at), bisect.bisect_right(x, at)
    joint = Trace([at], [float(np.interp(at, x, y))]) if start > 0 and end < len(x) else Trace([], [])
    return Trace(x[:end] + joint.x, y[:end] + joint.y), Trace(joint.x + x[start:], joint.y + y[start:])


def _finite(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    kept = np.isfinite(y)
    return (x, y) if kept.all() else (x[kept], y[kept])

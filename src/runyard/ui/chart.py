"""Charts as data. The page, the terminal, pictures and reports all draw these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from runyard.ui.series import Axis

MOST_SMOOTHING = 0.3


@dataclass(frozen=True, kw_only=True)
class Options:
    metrics: Sequence[str] = ()  # none means the most telling ones
    most_charts: int = 12  # if no metric is named
    axis: Axis = "step"
    smoothing: float = 0.0  # the window, as a share of the curve
    seeds: bool = False  # draw runs that differ only in their seeds as one mean with a band
    span: tuple[float, float] = (-math.inf, math.inf)


class Trace(msgspec.Struct):
    x: list[float]
    y: list[float]


class Band(msgspec.Struct):
    x: list[float]
    low: list[float]
    high: list[float]


class Line(msgspec.Struct, kw_only=True):
    entry: int  # its place in the legend
    trace: Trace
    raw: Trace | None = None  # before smoothing
    band: Band | None = None  # from the lowest seed to the highest
    trunk: Trace | None = None  # what a fork inherited, unless its parent is drawn too
    branch: tuple[float, float] | None = None  # where a fork leaves its parent
    gaps: list[float] = []  # where the value was NaN or infinite


class Chart(msgspec.Struct):
    metric: str
    lines: list[Line]


class Entry(msgspec.Struct):
    label: str
    runs: list[int]


class Curves(msgspec.Struct, kw_only=True):
    axis: Axis
    legend: list[Entry]
    charts: list[Chart]
    metrics: list[str]  # all that could be drawn
    notes: list[str]
    has_seeds: bool
    live: bool

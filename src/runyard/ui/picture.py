"""Draws charts as one PNG or SVG picture."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, LogLocator, NullLocator

from runyard.ui.chart import Curves, Line
from runyard.ui.palette import colour, x_unit

_MOST_LABELS, _LONGEST_LABEL = 20, 70
_STYLE = {
    "text.parse_math": False,  # a `$` in a name is text
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlelocation": "left",
    "grid.color": "#e5e7eb",
    "font.size": 9,
}


def draw(found: Curves, labels: Sequence[str], kind: str, *, log: bool) -> bytes:
    across = min(len(found.charts), 2)
    down, (unit, divisor) = math.ceil(len(found.charts) / across), x_unit(found)
    shown = [
        label if len(label) <= _LONGEST_LABEL else f"{label[:_LONGEST_LABEL]}…"
        for label in labels[:_MOST_LABELS]
    ]
    legend_across = across * (2 if max(map(len, shown)) < 45 else 1)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore", UserWarning)  # of letters that the font lacks
        height = 3.6 * down + 0.2 * math.ceil(len(shown) / legend_across)
        figure = Figure(figsize=(6.4 * across, height), layout="constrained")
        for place, chart in enumerate(found.charts, start=1):
            axes = figure.add_subplot(down, across, place, title=chart.metric, xlabel=unit)
            for line in chart.lines:
                _draw_line(axes, line, divisor)
            if log:
                _use_log_scale(axes)
        keys = [Line2D([], [], color=colour(entry)) for entry in range(len(shown))]
        figure.legend(keys, shown, loc="outside lower center", ncols=legend_across, frameon=False)
        figure.savefig(output := io.BytesIO(), format=kind, dpi=150)
    return output.getvalue()


def _draw_line(axes: Axes, line: Line, divisor: float) -> None:
    tint = colour(line.entry)
    if band := line.band:
        axes.fill_between(
            np.divide(band.x, divisor), band.low, band.high, color=tint, alpha=0.18, linewidth=0
        )
    for trace, style in (
        (line.raw, {"alpha": 0.25, "linewidth": 0.8}),
        (line.trunk, {"linestyle": ":"}),
        (line.trace, {}),
    ):
        if trace:
            marker = "." if trace is line.trace and len(trace.x) < 30 else ""
            axes.plot(np.divide(trace.x, divisor), trace.y, color=tint, marker=marker, **style)
    if line.branch:
        axes.plot(line.branch[0] / divisor, line.branch[1], "o", color=tint, markerfacecolor="white")
    if line.gaps:
        top = axes.get_xaxis_transform()
        axes.plot(
            np.divide(line.gaps, divisor), [1] * len(line.gaps), "x", color=tint, transform=top, clip_on=False
        )


def _use_log_scale(axes: Axes) -> None:
    """A loss seldom spans a power of ten, which would leave the usual ticks out of sight."""
    axes.set_yscale("log", nonpositive="mask")
    low, high = axes.get_ylim()
    subs = (1, 2, 5) if high < 1e3 * low else (1,)
    axes.yaxis.set_major_locator(AutoLocator() if high < 10 * low else LogLocator(subs=subs))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())

"""Draws charts as one PDF, SVG or PNG figure."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, LogLocator, NullLocator

from runyard.base.errors import UserError
from runyard.ui.chart import Curves, Line
from runyard.ui.figure import WHOLE, Look, Range
from runyard.ui.palette import COLOURS, colour, x_unit

_MOST_LABELS, _LONGEST_LABEL = 20, 70
_PANEL = (6.4, 3.6)  # inches
_LETTER, _KEY, _LINE = 0.07, 0.6, 0.2  # inches in a legend: a letter's width, a key's, and a line's height
_DASHES: tuple[Any, ...] = ("-", "--", "-.")  # for when the colours have run out
_UNDATED: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_STYLE = {
    "text.parse_math": False,  # a `$` in a name is text
    "svg.fonttype": "none",
    "svg.hashsalt": "runyard",  # so that the same curves give the same file
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e5e7eb",
    "font.size": 9,
}


def draw(found: Curves, labels: Sequence[str], kind: str, *, log: bool, look: Look | None = None) -> bytes:
    """`kind` is one of `figure.KINDS`. Matplotlib's settings are global, so draw in one thread at a time."""
    look = look or Look()
    if log and any(-math.inf < end <= 0 for end in look.y_range):
        raise UserError("the range of a logarithmic scale must be above 0.")
    across = min(len(found.charts), 2)
    down, (unit, divisor) = math.ceil(len(found.charts) / across), x_unit(found)
    width = look.size[0] if look.size else _PANEL[0] * across
    keys, shown, columns = _legend(found, labels, width)
    height = look.size[1] if look.size else _PANEL[1] * down + _LINE * math.ceil(len(shown) / columns)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore", UserWarning)  # of letters that the font lacks
        figure = Figure(figsize=(width, height), layout="constrained")
        for place, chart in enumerate(found.charts, start=1):
            axes = figure.add_subplot(down, across, place)
            axes.set_xlabel(unit if look.x_label is None else look.x_label)
            axes.set_ylabel(chart.metric if look.y_label is None else look.y_label)
            if look.y_label is not None and len(found.charts) > 1:
                axes.set_title(chart.metric)
            for line in chart.lines:
                _draw_line(axes, line, divisor, look.x_range)
            if log:
                axes.set_yscale("log", nonpositive="mask")
            if look.x_range != WHOLE:
                _fit_to_view(axes, chart.lines, look.x_range, log=log)
            axes.set_xlim(*_limits(look.x_range, divisor))
            axes.set_ylim(*_limits(look.y_range))
            if found.axis == "step":
                axes.locator_params("x", integer=True)
            if log:
                _use_log_ticks(axes)
        if look.title:
            figure.suptitle(look.title, wrap=True)
        if shown:
            title = _explanation(found) if look.legend_title is None else look.legend_title
            figure.legend(keys, shown, loc="outside lower center", ncols=columns, frameon=False, title=title)
        output = io.BytesIO()
        figure.savefig(output, format=kind, dpi=300 if look.size else 150, metadata=_UNDATED[kind])
    return output.getvalue()


def _legend(found: Curves, labels: Sequence[str], width: float) -> tuple[list[Line2D], list[str], int]:
    """The keys and texts of the lines that are drawn and have a label, and how many columns fit."""
    drawn = sorted({line.entry for chart in found.charts for line in chart.lines if labels[line.entry]})
    entries = drawn[:_MOST_LABELS]
    keys = [Line2D([], [], color=colour(entry), linestyle=_dashes(entry)) for entry in entries]
    letters = int((width - _KEY) / _LETTER)
    texts = [textwrap.fill(_clipped(labels[entry]), letters) for entry in entries]
    if len(drawn) > len(entries):
        keys.append(Line2D([], [], linestyle=""))
        texts.append(f"and {len(drawn) - len(entries)} more")
    if sum(_KEY + _LETTER * len(text) for text in texts) <= width:
        return keys, texts, max(1, len(texts))
    widest = _KEY + _LETTER * max(map(len, texts), default=0)
    return keys, texts, max(1, min(len(texts), int(width / widest)))


def _clipped(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[:_LONGEST_LABEL]}…"


def _explanation(found: Curves) -> str:
    """What is drawn besides plain curves, for a figure that stands alone."""
    lines = [line for chart in found.charts for line in chart.lines]
    parts = {
        "mean and range over seeds": any(line.band for line in lines),
        "smoothed": any(line.raw for line in lines),
        "×: not finite": any(line.gaps for line in lines),
    }
    return "; ".join(text for text, applies in parts.items() if applies)


def _draw_line(axes: Axes, line: Line, divisor: float, span: Range) -> None:
    tint = colour(line.entry)
    if band := line.band:
        axes.fill_between(
            np.divide(band.x, divisor), band.low, band.high, color=tint, alpha=0.18, linewidth=0
        )
    for trace, style in (
        (line.raw, {"alpha": 0.25, "linewidth": 0.8}),
        (line.trunk, {"linestyle": ":"}),
        (line.trace, {"linestyle": _dashes(line.entry)}),
    ):
        if trace:
            marker = "." if trace is line.trace and len(trace.x) < 30 else ""
            axes.plot(np.divide(trace.x, divisor), trace.y, color=tint, marker=marker, **style)
    if line.branch:
        axes.plot(line.branch[0] / divisor, line.branch[1], "o", color=tint, markerfacecolor="white")
    gaps = [x for x in line.gaps if span[0] <= x <= span[1]]  # the axes do not clip these
    if gaps:
        top = axes.get_xaxis_transform()
        axes.plot(np.divide(gaps, divisor), [1] * len(gaps), "x", color=tint, transform=top, clip_on=False)


def _dashes(entry: int) -> Any:
    return _DASHES[entry // len(COLOURS) % len(_DASHES)]


def _limits(span: Range, divisor: float = 1) -> tuple[float | None, float | None]:
    low, high = (end / divisor if math.isfinite(end) else None for end in span)
    return low, high


def _fit_to_view(axes: Axes, lines: Sequence[Line], span: Range, *, log: bool) -> None:
    """A line has a point beyond each edge, which must not set the scale."""
    traces = [(one.x, one.y) for line in lines for one in (line.trace, line.raw, line.trunk) if one]
    traces += [(line.band.x, y) for line in lines if line.band for y in (line.band.low, line.band.high)]
    points = (point for xs, ys in traces for point in zip(xs, ys, strict=True))
    shown = [y for x, y in points if span[0] <= x <= span[1] and (y > 0 or not log)]
    if len(shown) > 1:
        axes.dataLim.intervaly = min(shown), max(shown)
        axes.autoscale_view(scalex=False)


def _use_log_ticks(axes: Axes) -> None:
    """A loss seldom spans a power of ten, which would leave the usual ticks out of sight."""
    low, high = axes.get_ylim()
    subs = (1, 2, 5) if high < 1e3 * low else (1,)
    axes.yaxis.set_major_locator(AutoLocator() if high < 10 * low else LogLocator(subs=subs))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())

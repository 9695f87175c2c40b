"""Draws a chart in text."""

import math
import sys
from collections.abc import Sequence

import plotext

from runyard.ui.chart import Chart, Trace
from runyard.ui.figure import Look, Range

_COLOURS = (33, 208, 35, 197, 99, 38, 178, 130, 245, 106)  # of the 256, readable on light and on dark
_MARKS = "•ox+*#@%=~"
_SHORT = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e4, "k"))


def draw(
    chart: Chart,
    labels: Sequence[str],
    unit: tuple[str, float],
    size: tuple[int, int],
    *,
    log: bool,
    colour: bool,
    look: Look,
) -> str:
    """Lines differ in colour, or without colour in their marks. `labels` must be safe for a terminal."""
    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(*size)
    xs, ys, legend = [], [], []
    for place, line in enumerate(chart.lines):
        is_fine = colour or len(chart.lines) == 1
        tint, mark = (
            _COLOURS[line.entry % len(_COLOURS)],
            "braille" if is_fine else _MARKS[place % len(_MARKS)],
        )
        faint = [line.trunk] if line.trunk else []
        faint += [Trace(line.band.x, edge) for edge in (line.band.low, line.band.high)] if line.band else []
        for trace, marker in (*((trace, ".") for trace in faint), (line.trace, mark)):
            points = [
                (x / unit[1], math.log10(y) if log else y)
                for x, y in zip(trace.x, trace.y, strict=True)
                if (y > 0 or not log) and _within(x, look.x_range) and _within(y, look.y_range)
            ]
            if points:
                plotext.plot(*zip(*points, strict=True), marker=marker, color=tint)
                xs += [x for x, _ in points]
                ys += [y for _, y in points]
        key = plotext.colorize("──", tint) if is_fine else mark * 2
        gaps = f"  (NaN or infinite from {line.gaps[0] / unit[1]:g})" if line.gaps else ""
        last = f"  {line.trace.y[-1]:.5g}" if line.trace.y else ""
        legend.append(f"  {key} {labels[line.entry]}{last}{gaps}")
    picture = "  No value can be drawn."
    if xs:
        x_ticks = _round_numbers(min(xs), max(xs), max(2, size[0] // 16))
        plotext.xticks(x_ticks, list(map(_short, x_ticks)))
        y_ticks = _round_numbers(min(ys), max(ys), max(2, size[1] // 4))
        plotext.yticks(y_ticks, [f"{10**y:.3g}" if log else _short(y) for y in y_ticks])
        picture = "\n".join(line.rstrip() for line in plotext.build().rstrip().splitlines())
    heading = f"{look.y_label or chart.metric} by {look.x_label or unit[0]}{', log scale' if log else ''}"
    text = "\n".join([heading, picture, *filter(None, [look.legend_title]), *legend])
    return text if colour else "\n".join(line.rstrip() for line in plotext.uncolorize(text).splitlines())


def _within(value: float, span: Range) -> bool:
    return span[0] <= value <= span[1]


def _round_numbers(low: float, high: float, most: int) -> list[float]:
    if not sys.float_info.min < (high - low) / most < math.inf:
        return [low]
    power = 10 ** math.floor(math.log10((high - low) / most))
    gap = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= most + 1)
    return [gap * multiple for multiple in range(math.ceil(low / gap), math.floor(high / gap) + 1)] or [low]


def _short(number: float) -> str:
    for size, letter in _SHORT:
        if size <= abs(number) < 1e15:
            return f"{number / (1e3 if letter == 'k' else size):.6g}{letter}"
    return f"{number:.6g}"

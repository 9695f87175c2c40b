"""What terminal plots and pictures have in common with the page's charts."""

from runyard.ui.chart import Curves

# The light theme's, in static/styles/theme.css.
COLOURS = (
    "#2563eb",
    "#e8710a",
    "#0f9d6b",
    "#d6336c",
    "#7c4dff",
    "#0aa2c0",
    "#b08800",
    "#8d5b3c",
    "#64748b",
    "#6a9f12",
)
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


def colour(entry: int) -> str:
    return COLOURS[entry % len(COLOURS)]


def x_unit(found: Curves) -> tuple[str, float]:
    """The axis's name, and what to divide x by."""
    if found.axis != "time":
        return found.axis, 1
    longest = max((x for chart in found.charts for line in chart.lines for x in line.trace.x[-1:]), default=0)
    return next((unit for unit in _TIME_UNITS if longest >= 3 * unit[1]), ("seconds", 1))

"""How a figure is labelled and framed, apart from the curves that it shows."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runyard.base.errors import UserError, did_you_mean
from runyard.spec.values import as_text
from runyard.store.query.describe import settings_of
from runyard.store.query.text import visible
from runyard.store.status import Summary
from runyard.ui.chart import Curves

KINDS = ("pdf", "svg", "png")
Range = tuple[float, float]
WHOLE: Range = (-math.inf, math.inf)

_INCHES = {"in": 1.0, "cm": 1 / 2.54, "mm": 1 / 25.4}
_SMALLEST, _LARGEST = 1.5, 40  # inches
_FIELD = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True, kw_only=True)
class Look:
    """None leaves a text to the figure, and an empty text leaves it out."""

    title: str | None = None
    x_label: str | None = None
    y_label: str | None = None
    legend_title: str | None = None
    size: tuple[float, float] | None = None  # inches
    x_range: Range = WHOLE  # in steps, seconds or tokens
    y_range: Range = WHOLE


def read_size(text: str) -> tuple[float, float]:
    """WIDTHxHEIGHT in inches, or with cm or mm after it."""
    number = r"\s*(\d+\.?\d*|\.\d+)\s*"
    match = re.fullmatch(rf"{number}[x×,]{number}(in|cm|mm)?", text.lower())
    if match is None:
        raise UserError(f"a size must be written like 3.3x2.5 (inches) or 8.5x6cm, not '{text}'.")
    width, height = (float(side) * _INCHES[match[3] or "in"] for side in (match[1], match[2]))
    if not (_SMALLEST <= width <= _LARGEST and _SMALLEST <= height <= _LARGEST):
        raise UserError(f"each side of a figure must be from {_SMALLEST} to {_LARGEST} inches, not {text}.")
    return width, height


def read_range(text: str) -> Range:
    """LOW:HIGH, of which either may be left out."""
    try:
        first, second = re.split("[:,]", text)
        low, high = float(first or "-inf"), float(second or "inf")
    except ValueError:
        raise UserError(f"a range must be written like 0:1000, 100: or :0.5, not '{text}'.") from None
    if not low < high:
        raise UserError(f"the range {text} must go from a lower number to a higher one.")
    return low, high


def legend_labels(
    found: Curves, summaries: Mapping[int, Summary], template: str | None = None, names: Sequence[str] = ()
) -> list[str]:
    """`names` in the legend's order, else `template` filled from each line's settings, else the usual."""
    usual = [visible(entry.label) for entry in found.legend]
    if names and template is not None:
        raise UserError("name the lines with either --label or --legend.")
    if names and len(names) != len(usual):
        raise UserError(f"give one --label for each line, in this order: {'; '.join(usual)}")
    if template is None:
        return list(map(visible, names)) or usual
    firsts = [summaries[entry.runs[0]] for entry in found.legend]
    fields = [{"id": one.run.id, "name": one.record.job.name, **settings_of(one)} for one in firsts]
    known = {key for own in fields for key in own}
    template = template if _FIELD.search(template) else f"{{{template}}}"
    for key in _FIELD.findall(template):
        if key not in known:
            raise UserError(f"the legend names '{key}', which no run has. {did_you_mean(key, known)}")
    return [_filled(template, own) for own in fields]


def _filled(template: str, fields: Mapping[str, object]) -> str:
    return visible(_FIELD.sub(lambda match: as_text(fields.get(match[1], "-")), template))

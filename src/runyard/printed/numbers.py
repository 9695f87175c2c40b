"""Numbers as programs print them."""

import re
from typing import NamedTuple

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?![\d])(?:\.\d+)?"
_DECIMAL = r"(?:\d+(?:\.\d+|\.(?![\w.]))?|\.\d+)(?:[eE][-+]?\d+)?"
# Whatever starts like a number, clocks and dates included, so that the text between tokens repeats exactly.
TOKEN = re.compile(
    r"(?=[-+.\dnNiI])(?<![\w.@])(?<![\w@]-)(?<![Tt]op )("
    r"\d+(?:[-/]\d\d?){2}(?![\d.])|\d+(?::\d\d)+(?![\d])(?:[.,]\d+)?|\d+(?:\.\d+){2,}"
    rf"|(?!\dD\b)[-+]?(?:{_GROUPED}|{_DECIMAL})(?:(?: ?/ *| of )(?:{_GROUPED}|{_DECIMAL}))*(?:%|[^\W\d]\w*)?"
    r"|[-+]?(?:nan|NaN|NAN|inf|Inf|Infinity)\b%?)"
)
_PARTS = re.compile(rf"([-+]?{_GROUPED}|{NUMBER})(?:(?: ?/ *| of )([\d,]+))?([^\W\d]+|%)?")
_IS_NUMBER = re.compile(NUMBER).fullmatch
_WRAPPED = re.compile(
    r"\b(?:tensor|Tensor|tf\.Tensor|array|Array|DeviceArray|(?:np|numpy)\.(?:float|int)\d+)"
    rf"\(\[?\s*({NUMBER})\s*\]?(?:, *[a-z_]+=(?:\(\)|[^(),])*)*\)"
)
_ALONE_IN_LIST = re.compile(r"(=|: )\[\s*(-?\d+\.\d*(?:e[-+]?\d+)?|nan)\s*\]")


class Quantity(NamedTuple):
    value: float
    total: int | None = None  # of `3/90`
    unit: str = ""


def number_in(text: str) -> float | None:
    if not _IS_NUMBER(text):
        return None
    return int(text) if len(text) < 19 and text.lstrip("+-").isdigit() else float(text)


def quantity_in(token: str) -> Quantity | None:
    """None for a clock, a date, a version or a list."""
    if (value := number_in(token)) is not None:
        return Quantity(value)
    if (parts := _PARTS.fullmatch(token)) is None:
        return None
    value, total = number_in(parts[1].replace(",", "")), (parts[2] or "").replace(",", "")
    if value is None or len(total) > 18:
        return None
    unit = "" if parts[3] in (None, "st", "nd", "rd", "th") else parts[3]
    return Quantity(value, int(total) if total else None, unit)


def unwrapped(line: str) -> str:
    """With `tensor(0.5, device='cuda:0')`, `np.float64(0.5)` and `=[0.5]` as plain numbers."""
    if "(" in line:
        line = _WRAPPED.sub(r"\1", line)
    if "=[" in line or ": [" in line:
        line = _ALONE_IN_LIST.sub(r"\1\2", line)
    return line

"""Values as text for people and for CSV. Users' text stays text in both."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from runyard.spec.values import as_text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def visible(text: str) -> str:
    """One line, with control characters written out so that they cannot steer the terminal."""
    return text if text.isprintable() else _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def cell(value: Any) -> str:
    """A metric or a setting, for a person to read."""
    if isinstance(value, str):
        return visible(value)
    if type(value) is int:
        return str(value)
    if isinstance(value, float):
        return f"{value:.5g}" if abs(value) < 1e5 else f"{value:.0f}" if abs(value) < 1e12 else f"{value:.4e}"
    return "" if value is None else visible(as_text(value))


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    output = io.StringIO()
    csv.writer(output).writerows(map(_csv_cell, row) for row in rows)
    return output.getvalue()


def _csv_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return "" if value is None else as_text(value)

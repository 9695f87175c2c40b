"""Prints results: strict JSON, aligned tables and CSV. Users' text stays text in each."""

import csv
import re
import shlex
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import click
import msgspec

from runyard.spec.job import Command
from runyard.spec.values import as_text

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def print_json(value: Any) -> None:
    """NaN and infinity become null, since JSON has neither."""
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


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


def command_line(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def format_table(header: Sequence[str] | None, rows: Sequence[Sequence[str]], indent: str = "") -> str:
    lines = [list(map(visible, header)), *rows] if header else rows
    columns = map(_padded, zip(*lines, strict=True))
    return "\n".join(indent + "  ".join(line).rstrip() for line in zip(*columns, strict=True))


def print_csv(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerows([[_csv_cell(value) for value in row] for row in (header, *rows)])


def _csv_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return "" if value is None else as_text(value)


def _padded(column: Sequence[str]) -> list[str]:
    if "".join(column).isascii():
        widest = max(map(len, column))
        return [text.ljust(widest) for text in column]
    widths = list(map(_width, column))
    widest = max(widths)
    return [text + " " * (widest - width) for text, width in zip(column, widths, strict=True)]


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(letter) else 1 + (unicodedata.east_asian_width(letter) in "WF")
        for letter in text
    )

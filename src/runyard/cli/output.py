"""Prints results: strict JSON, aligned tables and CSV. Users' text stays text in each."""

import os
import shlex
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import click
import msgspec

from runyard.spec.job import Command
from runyard.store.query.text import cell as cell
from runyard.store.query.text import csv_text
from runyard.store.query.text import visible as visible

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")


def print_json(value: Any) -> None:
    """NaN and infinity become null, since JSON has neither."""
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def command_line(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def format_table(header: Sequence[str] | None, rows: Sequence[Sequence[str]], indent: str = "") -> str:
    lines = [list(map(visible, header)), *rows] if header else rows
    columns = map(_padded, zip(*lines, strict=True))
    return "\n".join(indent + "  ".join(line).rstrip() for line in zip(*columns, strict=True))


def print_csv(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    sys.stdout.write(csv_text([header, *rows]))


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


def short_path(path: str | os.PathLike[str]) -> str:
    return min(os.fspath(path), os.path.relpath(path), key=len)

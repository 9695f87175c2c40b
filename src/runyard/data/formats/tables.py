"""The rows of CSV, TSV, JSON, JSON Lines and Parquet files, each with its line."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from runyard.base.errors import UserError, did_you_mean
from runyard.base.text import split_lines
from runyard.data.formats import delimited
from runyard.data.formats.files import DOCUMENT_FORMATS, format_of, open_data, text_in

_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", type(None): "null", bool: "a boolean"}
_SPACE = re.compile(r"[ \t\n]*")


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    number: int  # of the line on which it starts; in Parquet, of the row
    values: dict[str, Any]  # by column; in CSV and TSV all are text

    @property
    def place(self) -> str:
        """To begin an error's message with."""
        return f"{self.path}, row {self.number:,}" if self._is_parquet else f"{self.path}:{self.number}"

    def text(self, column: str) -> str:
        if not isinstance(text := self.values[column], str):
            what = "column" if self._is_parquet else "field"
            raise UserError(f"{self.place}: the {what} '{column}' is {_type(text)}, not text.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(text[error.start]):04x}"
            raise UserError(
                f"{self.place}: {half} is half of a character, and its other half is missing."
            ) from None
        return text

    @property
    def _is_parquet(self) -> bool:
        return format_of(self.path) == "parquet"


def read_rows(path: Path, columns: Sequence[str] = (), encoding: str = "utf-8") -> Iterator[Row]:
    """Every row has `columns`, or is refused. With none named, a row has all that the file gives it.

    All but a JSON file that is one list are streamed. A byte-order mark overrides `encoding`.
    """
    if (kind := format_of(path)) not in DOCUMENT_FORMATS:
        raise UserError(f"{path} is not a table: it ends in none of .json, .{', .'.join(DOCUMENT_FORMATS)}.")
    if kind in ("csv", "tsv"):
        yield from (Row(path, *row) for row in delimited.read(path, columns, encoding))
        return
    with open_data(path) as file:
        yield from (
            _parquet(path, file, columns) if kind == "parquet" else _json(path, file, columns, encoding)
        )


def read_documents(path: Path, field: str = "text", encoding: str = "utf-8") -> Iterator[str]:
    """The text in `field` of each row."""
    return (row.text(field) for row in read_rows(path, [field], encoding))


def _json(path: Path, file: IO[bytes], columns: Sequence[str], encoding: str) -> Iterator[Row]:
    for number, value in _json_values(path, file, encoding):
        if not isinstance(value, dict):
            example = f'{{"{next(iter(columns), "text")}": ...}}'
            raise UserError(
                f"{path}:{number}: each row must be an object such as {example}, not {_type(value)}."
            )
        for column in columns:
            if column not in value:
                raise UserError(
                    f"{path}:{number}: there is no field '{column}'. {did_you_mean(column, value)}"
                )
        yield Row(path, number, value)


def _json_values(path: Path, file: IO[bytes], encoding: str) -> Iterator[tuple[int, Any]]:
    lines = split_lines(text_in(file, path, encoding))
    may_be_a_list = True
    for number, line in enumerate(lines, 1):
        if not (text := line.strip().lstrip("\ufeff")):  # `cat` leaves the marks of later files in place
            continue
        if may_be_a_list and text.startswith("["):
            yield from _items(path, "\n" * (number - 1) + "\n".join([line, *lines]))
            return
        may_be_a_list = False
        try:
            yield number, json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = (
                f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise UserError(
                f"{path}:{number}: not valid JSON ({problem}). Each line must be one whole object."
            ) from None


def _items(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """A list's items, one at a time so that their lines are known."""

    def after_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    decoder, number, counted = json.JSONDecoder(), 1, 0
    at = after_space(text.index("[") + 1)
    try:
        while not text.startswith("]", at):
            number, counted = number + text.count("\n", counted, at), at
            value, end = decoder.raw_decode(text, at)
            yield number, value
            if text.startswith(",", at := after_space(end)):
                at = after_space(at + 1)
            elif not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if (end := after_space(at + 1)) < len(text):
            raise json.JSONDecodeError("Extra data after the list", text, end)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno})."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}:{number}: not valid JSON ({error}).") from None


def _type(value: Any) -> str:
    return _JSON_TYPES.get(
        type(value), "a number" if isinstance(value, int | float) else type(value).__name__
    )


def _parquet(path: Path, file: IO[bytes], columns: Sequence[str]) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"reading {path} needs pyarrow: pip install 'runyard[parquet]'") from None
    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
        for column in columns:
            if column not in (names := table.schema_arrow.names):
                raise UserError(f"{path} has no column '{column}'. {did_you_mean(column, names)}")
        wanted = list(dict.fromkeys(columns)) or None
        for group in range(table.num_row_groups):
            for batch in table.iter_batches(1024, row_groups=[group], columns=wanted, use_threads=False):
                for values in batch.to_pylist():
                    number += 1
                    yield Row(path, number, values)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is cut off, damaged or not Parquet: {str(error).strip()}") from None

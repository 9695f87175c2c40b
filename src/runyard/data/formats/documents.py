"""Text documents from JSON Lines and Parquet, streamed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from runyard.base.errors import UserError, did_you_mean
from runyard.base.text import split_lines
from runyard.data.formats.files import DOCUMENT_FORMATS, format_of, open_data, text_in

_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", type(None): "null", bool: "a boolean"}


def read_documents(path: Path, field: str = "text", encoding: str = "utf-8") -> Iterator[str]:
    """The text in `field` of each line or row. `encoding` is for JSON Lines without a byte order mark."""
    if (kind := format_of(path)) not in DOCUMENT_FORMATS:
        raise UserError(f"{path} is neither JSON Lines (.jsonl) nor Parquet (.parquet).")
    with open_data(path) as file:
        yield from _json_lines(path, file, field, encoding) if kind == "jsonl" else _rows(path, file, field)


def _json_lines(path: Path, file: IO[bytes], field: str, encoding: str) -> Iterator[str]:
    for number, line in enumerate(split_lines(text_in(file, path, encoding)), 1):
        if line := line.strip().lstrip("\ufeff"):  # `cat` leaves the marks of later files in place
            yield _text_of(line, field, f"{path}:{number}")


def _text_of(line: str, field: str, place: str) -> str:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"{place}: not valid JSON ({problem}). Each line must be one whole object.") from None
    if not isinstance(row, dict):
        raise UserError(f'{place}: each line must be an object such as {{"{field}": ...}}, not {_type(row)}.')
    if field not in row:
        raise UserError(f"{place}: there is no field '{field}'. {did_you_mean(field, row)}")
    if not isinstance(text := row[field], str):
        raise UserError(f"{place}: the field '{field}' is {_type(text)}, not text.")
    if (bad := _lone_surrogate(text)) is not None:
        raise UserError(f"{place}: \\u{bad:04x} is half of a character, and its other half is missing.")
    return text


def _lone_surrogate(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return ord(text[error.start])
    return None


def _type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "a number")


def _rows(path: Path, file: IO[bytes], field: str) -> Iterator[str]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"reading {path} needs pyarrow: pip install 'runyard[parquet]'") from None
    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
        if field not in (columns := table.schema_arrow.names):
            raise UserError(f"{path} has no column '{field}'. {did_you_mean(field, columns)}")
        for group in range(table.num_row_groups):
            for batch in table.iter_batches(1024, row_groups=[group], columns=[field], use_threads=False):
                for text in batch.column(0).to_pylist():
                    number += 1
                    if not isinstance(text, str):
                        found = "null" if text is None else batch.schema.types[0]
                        raise UserError(f"{path}, row {number:,}: the column '{field}' is {found}, not text.")
                    yield text
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is cut off, damaged or not Parquet: {str(error).strip()}") from None

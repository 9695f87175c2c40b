"""CSV and TSV with a header, as programs write them and as spreadsheets export them."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from runyard.base.errors import UserError, did_you_mean
from runyard.base.text import split_lines
from runyard.data.formats.files import format_of, open_data, text_in

_DELIMITERS = ("\t", ",", ";", "|")
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is part of the text
_LINES_FOR_A_HEADER = 20  # a title may stand above it
_LONGEST_CELL = 2**28


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read(path: Path, columns: Sequence[str], encoding: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line and its cells. Empty rows, and repeats of the header, are passed over."""
    csv.field_size_limit(max(_LONGEST_CELL, csv.field_size_limit()))
    header = _find_header(path, columns, encoding)
    names = _spelt_as(columns, header.names, f"{path}:{header.line}")
    least = max(at for at, name in enumerate(names, 1) if name)
    is_quoted = format_of(path) == "csv" or _is_quoted(path, header, encoding)
    for number, cells in _records(path, header, encoding, is_quoted=is_quoted):
        if not any(map(str.strip, cells)) or list(map(_tidy, cells)) == header.names:
            continue
        if len(cells) < least or any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{path}:{number}: the header has {least} columns, and this row has {len(cells)}. "
                f"A cell that holds {header.delimiter!r} or a line break must be in double quotes."
            )
        yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with open_data(path) as file:
        yield from split_lines(text_in(file, path, encoding))


def _find_header(path: Path, columns: Sequence[str], encoding: str) -> _Header:
    """The first line that names the columns, with the delimiter that makes it do so."""
    candidates = []
    for number, line in enumerate(itertools.islice(_lines(path, encoding), _LINES_FOR_A_HEADER), 1):
        ways = [_Header(number, each, _names_in(line, each)) for each in _DELIMITERS]
        ways.sort(key=lambda way: -len(way.names))
        if any(ways[0].names) and not line.lower().startswith("sep="):  # Excel's hint
            candidates += [way for way in ways if len(way.names) > 1] or [
                ways[0]._replace(delimiter=_NO_DELIMITER)
            ]
    wanted = {column.casefold() for column in columns}
    for header in candidates:
        if wanted <= {name.casefold() for name in header.names}:
            return header
    if not candidates:
        raise UserError(f"{path} has no header and no rows.")
    first = candidates[0]
    lacking = next(column for column in columns if column.casefold() not in map(str.casefold, first.names))
    raise UserError(
        f"{path}:{first.line}: the header has no column '{lacking}'. "
        f"{did_you_mean(lacking, [name[:40] for name in first.names if name])} "
        "If the file has no header, add one, or name it .txt to read it as plain text."
    )


def _names_in(line: str, delimiter: str) -> list[str]:
    return list(map(_tidy, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))


def _tidy(name: str) -> str:
    return name.replace("\ufeff", "").strip()


def _spelt_as(columns: Sequence[str], names: list[str], place: str) -> list[str]:
    """`Text` is the column `text`, unless there is one of exactly that name."""
    inexact = {column.casefold(): column for column in columns if column not in names}
    names = [inexact.get(name.casefold(), name) for name in names]
    for name in columns or filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{place}: the header has two columns '{name}'. Rename one.")
    return names


def _is_quoted(path: Path, header: _Header, encoding: str) -> bool:
    """Spreadsheets and pandas quote a TSV's cells, while most data sets' quotation marks are just text."""
    try:
        for _ in _records(path, header, encoding, is_quoted=True):
            pass
    except UserError:
        return False
    return True


def _records(
    path: Path, header: _Header, encoding: str, *, is_quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        (f"{line}\n" for line in itertools.islice(_lines(path, encoding), header.line, None)),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=header.delimiter in ",;|",
        strict=True,
    )
    number = header.line + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}:{number}: a quoted cell does not end properly ({error}). The file is cut off, or a "
            'quotation mark inside a cell is not doubled, as in "She said ""yes"".".'
        ) from None

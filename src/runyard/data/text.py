"""Reads a text file of any size, in pieces."""

from collections.abc import Iterator
from pathlib import Path

from runyard.base.text import BLOCK_BYTES
from runyard.data.formats.files import DOCUMENT_FORMATS, format_of, open_data, text_in
from runyard.data.formats.tables import read_documents


def documents_in(path: Path, field: str = "text", encoding: str = "utf-8") -> Iterator[Iterator[str]]:
    """Each document's text, in pieces: one for each row of a table, or else the whole file."""
    if format_of(path) in DOCUMENT_FORMATS:
        return (iter([text]) for text in read_documents(path, field, encoding))
    return iter([read_text(path, encoding)])


def read_text(path: Path, encoding: str = "utf-8", block_bytes: int = BLOCK_BYTES) -> Iterator[str]:
    """The file's text with `\\n` line ends. A byte-order mark overrides `encoding` and is dropped."""
    with open_data(path) as file:
        yield from text_in(file, path, encoding, block_bytes)

"""Reads a text file of any size, in pieces."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from runyard.base.errors import UserError
from runyard.data.formats.documents import read_documents
from runyard.data.formats.files import DOCUMENT_FORMATS, format_of, open_data

BLOCK_BYTES = 2**20

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_REMEDY = (
    "If it is text, name its encoding, such as data.encoding={example}; "
    "if not, leave it out with a glob such as 'folder/*.txt'."
)


def documents_in(path: Path, field: str = "text", encoding: str = "utf-8") -> Iterator[Iterator[str]]:
    """Each document's text, in pieces: one for each row of JSON Lines or Parquet, or else the whole file."""
    if format_of(path) in DOCUMENT_FORMATS:
        return (iter([text]) for text in read_documents(path, field, encoding))
    return iter([read_text(path, encoding)])


def read_text(path: Path, encoding: str = "utf-8", block_bytes: int = BLOCK_BYTES) -> Iterator[str]:
    """The file's text with `\\n` line ends. A byte-order mark overrides `encoding` and is dropped."""
    with open_data(path) as file:
        start = file.read(4)
        mark, encoding = next((pair for pair in _MARKS if start.startswith(pair[0])), (b"", encoding))
        file.seek(len(mark))
        decoder = codecs.getincrementaldecoder(encoding)()
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        line, finished = 1, False
        while not finished:
            block = file.read(block_bytes)
            finished = not block
            try:
                text = line_ends.decode(decoder.decode(block, finished), finished)
            except UnicodeDecodeError as error:
                before = line_ends.decode(error.object[: error.start].decode(encoding, "replace"), True)
                line += before.count("\n")
                problem = f"byte 0x{error.object[error.start]:02x} on line {line} is not {encoding.upper()}"
                raise UserError(f"{path}:{line}: {problem}. {_REMEDY.format(example='cp1252')}") from None
            except UnicodeError as error:  # UTF-16 without a mark, for one
                raise UserError(f"{path} cannot be read as {encoding}: {error}.") from None
            if (nul := text.find("\0")) >= 0:
                line += text.count("\n", 0, nul)
                problem = f"line {line} has a NUL byte, so this is not {encoding.upper()} text"
                raise UserError(f"{path}:{line}: {problem}. {_REMEDY.format(example='utf-16-le')}")
            line += text.count("\n")
            if text:
                yield text

"""Tells a data file's format, and opens it whether or not it is compressed."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from runyard.base.errors import UserError
from runyard.base.text import BLOCK_BYTES, blocks_of, decode

TOKEN_FORMATS = ("tok16", "tok32", "bin", "npy", "npz", "tfrecords")
DOCUMENT_FORMATS = ("jsonl", "parquet", "csv", "tsv")

_SUFFIXES = {f".{name}": name for name in TOKEN_FORMATS + DOCUMENT_FORMATS} | {
    ".tfrecord": "tfrecords",
    ".tab": "tsv",
    ".ndjson": "jsonl",
    ".json": "jsonl",  # as C4 and others name their JSON Lines
}
_GZIP_MAGIC = b"\x1f\x8b\x08"
_OTHER_COMPRESSION = (".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_REMEDY = (
    "If it is text, save it as UTF-8 or name its encoding, such as data.encoding=cp1252 or utf-16-le "
    "(--encoding for `runyard data`); if not, leave it out with a glob such as 'folder/*.txt'."
)


def format_of(path: Path) -> str:
    """One of `TOKEN_FORMATS` or `DOCUMENT_FORMATS`, by the file's name; for any other name, `text`."""
    if path.suffix.lower() in _OTHER_COMPRESSION:
        raise UserError(f"{path}: only gzip is read directly; unpack this file first.")
    if path.suffix.lower() in _WORKBOOKS:
        raise UserError(f"{path} is a workbook. Export its sheet as CSV in UTF-8, and name that file.")
    suffix = Path(path.stem if has_gzip_name(path) else path.name).suffix.lower()
    return _SUFFIXES.get(suffix.partition("-")[0], "text")  # shards end like .tfrecord-00003-of-00064


def has_gzip_name(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".gzip")


@contextlib.contextmanager
def open_data(path: Path) -> Iterator[IO[bytes]]:
    """The file's uncompressed bytes. A failure to open or unpack it names the file."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    with file:
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if _is_gzip(path, file) else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is cut off or damaged: {error}.") from None


def text_in(file: IO[bytes], source: object, encoding: str, block_bytes: int = BLOCK_BYTES) -> Iterator[str]:
    """A data file's text in pieces, with `\\n` line ends."""
    for text in decode(blocks_of(file, block_bytes), source, encoding, _REMEDY):
        yield text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def is_compressed(file: IO[bytes]) -> bool:
    return isinstance(file, gzip.GzipFile)


def _is_gzip(path: Path, file: IO[bytes]) -> bool:
    start = file.read(1 << 16)
    file.seek(0)
    if has_gzip_name(path):
        if not start:  # which Python's gzip would read as no data
            raise EOFError("it is empty")
        return format_of(path) != "parquet" or start.startswith(_GZIP_MAGIC)  # pandas names its inner codec
    # TensorFlow compresses records without renaming them. Bare ids can begin like gzip but do not unpack.
    try:
        return start.startswith(_GZIP_MAGIC) and bool(zlib.decompressobj(wbits=31).decompress(start))
    except zlib.error:
        return False

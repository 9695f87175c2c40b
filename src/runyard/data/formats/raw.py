"""Bare ids: `.tok16`, `.tok32`, and the `.bin` of nanoGPT or, behind a header, of llm.c."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from runyard.base.errors import UserError
from runyard.data.formats.ids import INT32, PIECE, UINT16, Document, Ids

DTYPES: dict[str, np.dtype[Any]] = {"tok16": UINT16, "tok32": INT32, "bin": UINT16}

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {(20240520, 1): UINT16, (20240801, 7): INT32}
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as an .npz file or a PyTorch model",
    b"\x93NUMPY": "a NumPy .npy array",
    b"MMIDIDX": "a Megatron index",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}


@dataclass(frozen=True)
class _Layout:
    dtype: np.dtype[Any]
    offset: int = 0
    promised: int | None = None  # the count in the header

    def count(self, path: Path, size: int) -> int:
        width = self.dtype.itemsize
        if self.promised is not None and size != self.offset + self.promised * width:
            raise UserError(
                f"{path} is cut off or damaged: its header promises {self.promised:,} tokens, which take "
                f"{self.offset + self.promised * width:,} bytes, but it has {size:,}."
            )
        if size % width:
            raise UserError(
                f"{path} has {size:,} bytes, which is not a whole number of {width}-byte ids: "
                "it is cut off, or in another format."
            )
        return (size - self.offset) // width


def map_ids(path: Path, file: IO[bytes], kind: str) -> Ids:
    layout = _layout(path, file, kind)
    if not (count := layout.count(path, file.seek(0, 2))):
        return np.empty(0, layout.dtype)
    return np.memmap(file, layout.dtype, "r", layout.offset, (count,))


def read(path: Path, file: IO[bytes], kind: str) -> Iterator[Document]:
    """The whole stream as one document, for a file that cannot be mapped."""
    layout = _layout(path, file, kind)

    def stream() -> Iterator[Ids]:
        file.seek(layout.offset)
        while data := file.read(PIECE * layout.dtype.itemsize):
            yield np.frombuffer(data, layout.dtype, len(data) // layout.dtype.itemsize)
        layout.count(path, file.tell())

    yield stream()


def _layout(path: Path, file: IO[bytes], kind: str) -> _Layout:
    start = file.read(32)
    for magic, what in _LOOKALIKES.items():
        if start.startswith(magic):
            raise UserError(f"{path} is {what}, not a file of bare token ids.")
    if kind == "bin" and len(start) >= 12:
        number, version, count = struct.unpack_from("<iiI", start)
        if (number, version) in _LLMC_DTYPES:
            return _Layout(_LLMC_DTYPES[number, version], _LLMC_HEADER_BYTES, count)
        if number in dict(_LLMC_DTYPES.keys()):
            raise UserError(f"{path} has an llm.c header of version {version}, which runyard does not know.")
    return _Layout(DTYPES[kind])

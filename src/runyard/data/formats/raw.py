"""Bare ids: `.tok16`, `.tok32` and nanoGPT's `.bin`, or behind a header, llm.c's `.bin` and `.npy`."""

import math
import struct
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from runyard.base.errors import UserError
from runyard.data.formats.ids import INT32, PIECE, UINT16, Document, Ids

DTYPES: dict[str, np.dtype[Any]] = {"tok16": UINT16, "tok32": INT32, "bin": UINT16}
FORMATS = (*DTYPES, "npy")

_SAMPLE_BYTES = 1 << 20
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


def map_ids(path: Path, file: IO[bytes], kind: str, dtype: str | None) -> Ids:
    layout = _layout(path, file, kind, dtype)
    if not (count := layout.count(path, file.seek(0, 2))):
        return np.empty(0, layout.dtype)
    return np.memmap(file, layout.dtype, "r", layout.offset, (count,))


def read(path: Path, file: IO[bytes], kind: str, dtype: str | None) -> Iterator[Document]:
    """The whole stream as one document, for a file that cannot be mapped."""
    layout = _layout(path, file, kind, dtype)

    def stream() -> Iterator[Ids]:
        file.seek(layout.offset)
        while data := file.read(PIECE * layout.dtype.itemsize):
            yield np.frombuffer(data, layout.dtype, len(data) // layout.dtype.itemsize)
        layout.count(path, file.tell())

    yield stream()


def _layout(path: Path, file: IO[bytes], kind: str, dtype: str | None) -> _Layout:
    """`dtype` is the user's word for a file whose name and header give none."""
    start = file.read(_SAMPLE_BYTES)
    if kind == "npy" and start.startswith(npy.MAGIC_PREFIX):
        return _npy_layout(path, file)
    for magic, what in _LOOKALIKES.items():
        if start.startswith(magic):
            raise UserError(f"{path} is {what}, not a file of bare token ids.")
    if kind == "bin" and len(start) >= 12:
        number, version, count = struct.unpack_from("<iiI", start)
        if (number, version) in _LLMC_DTYPES:
            return _Layout(_LLMC_DTYPES[number, version], _LLMC_HEADER_BYTES, count)
        if number in dict(_LLMC_DTYPES.keys()):
            raise UserError(f"{path} has an llm.c header of version {version}, which runyard does not know.")
    if kind in ("bin", "npy") and dtype is not None:
        return _Layout(np.dtype(dtype).newbyteorder("<"))
    if kind == "npy":  # as OLMo's are
        raise UserError(f"{path} has no NumPy header. If it holds bare ids, {_name_the_type(_likely(start))}")
    if kind == "bin" and (likely := _likely(start)) != "uint16":
        raise UserError(
            f"{path} seems to hold {likely} ids: read as uint16, every second one is 0 or nearly. "
            f"Please {_name_the_type(likely)}"
        )
    width, likely = DTYPES[kind].itemsize, _likely(start)
    is_confirmed = dtype is not None and np.dtype(dtype).itemsize == width
    if np.dtype(likely).itemsize > width and not is_confirmed:
        raise UserError(
            f"{path} seems to hold {likely} ids, which are wider than its name says. Name it .bin, and "
            f"{_name_the_type(likely)} If its name is right, give data.dtype={DTYPES[kind].name}."
        )
    return _Layout(DTYPES[kind])


def _name_the_type(likely: str) -> str:
    return f"give their type, as in data.dtype={likely} (--dtype for `runyard data`)."


def _likely(start: bytes) -> str:
    """Wider ids have upper halves of 0, or little more, since no vocabulary has a million tokens."""
    low, high = np.frombuffer(start, UINT16, len(start) // 4 * 2).reshape(-1, 2).T
    if len(low) < 4 or not low.any() or high.max() >= 16 or (high.any() and low.max() < 256):
        return "uint16"
    return "uint32" if low[1::2].any() or high[1::2].any() else "int64"


def _npy_layout(path: Path, file: IO[bytes]) -> _Layout:
    file.seek(0)
    try:
        is_old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise UserError(f"{path} is cut off or damaged: {error}.") from None
    if dtype.kind not in "iu" or sum(side > 1 for side in shape) > 1:
        raise UserError(
            f"{path} holds {dtype} values of shape {shape}, but token ids are a one-dimensional array of "
            "integers. Save rows that have no padding with array.ravel()."
        )
    return _Layout(dtype, file.tell(), math.prod(shape))

"""NumPy archives of one-dimensional integer arrays, one a document. Nothing is ever unpickled."""

import contextlib
import tokenize
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from runyard.base.errors import UserError
from runyard.data.formats.ids import PIECE, Document, Ids


def read(path: Path, file: IO[bytes]) -> Iterator[Document]:
    with _explaining(path):
        archive = zipfile.ZipFile(file)
    for member in archive.infolist():
        yield _array(path, archive, member)


def write(file: IO[bytes], documents: Iterable[Ids]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number, ids in enumerate(documents):
            with archive.open(f"arr_{number}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, ids, allow_pickle=False)


def _array(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[Ids]:
    with _explaining(path), archive.open(member) as file:
        is_old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)
        # NumPy saves an empty list as floats.
        if len(shape) != 1 or (dtype.kind not in "iu" and shape != (0,)):
            raise UserError(
                f"{path}: {member.filename} holds {dtype} values of shape {shape}, "
                "but token ids are one-dimensional arrays of integers."
            )
        if file.tell() + shape[0] * dtype.itemsize != member.file_size:
            raise ValueError(f"{member.filename} does not hold the {shape[0]:,} ids that it promises")
        while data := file.read(PIECE * dtype.itemsize):
            yield np.frombuffer(data, dtype)


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, ValueError, RuntimeError, OSError, SyntaxError, tokenize.TokenError) as error:
        raise UserError(f"{path} is cut off, damaged or not a NumPy archive: {error}.") from None

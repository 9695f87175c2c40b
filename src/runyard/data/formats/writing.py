"""Writes token files, whole or not at all."""

import contextlib
import gzip
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, cast

import numpy as np

from runyard.base.errors import RunyardError, UserError
from runyard.base.files import replacing
from runyard.data.formats import npz, raw, tfrecords
from runyard.data.formats.files import format_of, has_gzip_name
from runyard.data.formats.ids import INT32, LARGEST_ID, Ids, first_outside, pieces

_WRITTEN = ("tok16", "tok32", "bin", "npz", "tfrecords")
KEEP_DOCUMENTS = ("npz", "tfrecords")


def output_format(path: Path) -> str:
    """The format that `write_tokens` would give `path`, so that a wrong name is refused before any work."""
    if (kind := format_of(path)) not in _WRITTEN:
        raise UserError(f"cannot write tokens to {path}: end its name in one of .{', .'.join(_WRITTEN)}.")
    if kind == "npz" and has_gzip_name(path):
        raise UserError(
            f"cannot write {path}: an .npz file is compressed already, so leave out {path.suffix}."
        )
    return kind


def write_tokens(path: Path, documents: Iterable[Ids | Sequence[int]]) -> int:
    """Write in the format that the name asks for, and return the number of tokens.

    `.npz` and `.tfrecords` keep documents apart; the others join them with nothing between.
    """
    kind = output_format(path)
    dtype = raw.DTYPES.get(kind, INT32)
    count = 0

    def checked() -> Iterator[Ids]:
        nonlocal count
        for ids in (np.asarray(document) for document in documents):
            if (position := first_outside(ids, int(np.iinfo(dtype).max) + 1)) is not None:
                raise _does_not_fit(path, int(ids[position]))
            count += len(ids)
            if len(ids):
                yield ids

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _creating(path) as file:
            if kind in raw.DTYPES:
                file.writelines(piece.astype(dtype).tobytes() for ids in checked() for piece in pieces(ids))
            else:
                (npz.write if kind == "npz" else tfrecords.write)(file, checked())
    except OSError as error:
        raise RunyardError(f"could not write {path}: {error.strerror or error}.") from None
    return count


@contextlib.contextmanager
def _creating(path: Path) -> Iterator[IO[bytes]]:
    with replacing(path) as draft, draft.open("wb") as file:
        if has_gzip_name(path):
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
                yield cast(IO[bytes], compressed)
        else:
            yield file


def _does_not_fit(path: Path, id_: int) -> UserError:
    if 0 <= id_ <= LARGEST_ID:
        return UserError(f"cannot write {path}: the id {id_} does not fit in 16 bits. Write .tok32 instead.")
    return UserError(f"cannot write {path}: {id_} cannot be a token id.")

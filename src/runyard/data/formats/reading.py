"""Opens any token file as a mapped array, converting it into the cache first where it has to."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from runyard.base.errors import RunyardError, UserError
from runyard.base.files import claim_folder, remove_tree, sync, temporary_name
from runyard.base.places import SEAL
from runyard.base.readers import restrict
from runyard.data.cache import cache_folder, entry_name, readers_in_cache
from runyard.data.formats import npz, raw, tfrecords
from runyard.data.formats.files import TOKEN_FORMATS, format_of, is_compressed, open_data
from runyard.data.formats.ids import INT32, LARGEST_ID, UINT16, Document, Ids, first_outside
from runyard.data.seals import is_intact, write_seal

_CACHE_VERSION = 1


@dataclass(frozen=True, eq=False)
class TokenFile:
    path: Path
    tokens: Ids  # read-only and mapped
    ends: Ids  # where each document ends; a format without documents has one

    def documents(self) -> Iterator[Ids]:
        start = 0
        for end in self.ends:
            yield self.tokens[start:end]
            start = end

    def check_vocabulary(self, size: int) -> None:
        """Refuse the file if a model with `size` tokens lacks one of its ids. This reads all of it."""
        if (position := first_outside(self.tokens, size)) is not None:
            raise UserError(
                f"{self.path} holds the id {self.tokens[position]} (token {position + 1:,}), but the "
                f"vocabulary has only the ids 0 to {size - 1}. Was it made with another tokenizer?"
            )


def open_tokens(path: Path, dtype: str | None = None) -> TokenFile:
    """`dtype` is that of a `.bin` or `.npy` file without a header."""
    if (kind := format_of(path)) not in TOKEN_FORMATS:
        raise UserError(f"{path} is not a token file: its name ends in none of .{', .'.join(TOKEN_FORMATS)}.")
    with open_data(path) as file:
        if kind in raw.FORMATS and not is_compressed(file):
            tokens = raw.map_ids(path, file, kind, dtype)
            return TokenFile(path, tokens, np.array([len(tokens)]))
        status = os.fstat(file.fileno())
        stamp = (
            _CACHE_VERSION,
            dtype,
            path.resolve(),
            status.st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
        )
        try:
            folder = cache_folder("converted") / entry_name(ascii(stamp), readers_in_cache([path]))
            if folder.exists():
                if is_intact(folder / SEAL) and (found := _load(path, folder)):
                    return found
                remove_tree(folder)
            _convert(path, file, kind, dtype, folder)
        except OSError as error:
            if error.errno is None:  # gzip's, which `open_data` explains
                raise
            raise RunyardError(
                f"could not convert {path} into the cache: {error}. Set RUNYARD_CACHE to use another folder."
            ) from None
    if (found := _load(path, folder)) is None:
        raise RunyardError(
            f"{folder}, the converted copy of {path}, was removed while it was being opened; try again."
        )
    return found


def _load(path: Path, folder: Path) -> TokenFile | None:
    """The converted copy, unless it is gone."""
    try:
        ends = _map(folder / "ends", np.dtype("<i8"))
        kind = "tok16" if (folder / "tok16").exists() else "tok32"
        tokens = _map(folder / kind, raw.DTYPES[kind])
    except (FileNotFoundError, ValueError):
        return None
    return TokenFile(path, tokens, ends) if len(tokens) == (ends[-1] if len(ends) else 0) else None


def _map(path: Path, dtype: np.dtype[Any]) -> Ids:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


def _convert(path: Path, file: IO[bytes], kind: str, dtype: str | None, folder: Path) -> None:
    draft = temporary_name(folder)
    draft.mkdir()
    restrict(draft, readers_in_cache([path]))
    try:
        # Most vocabularies fit 16 bits, and a larger one shows within the first few documents.
        if not _store(path, _documents(path, file, kind, dtype), draft / "tok16", UINT16):
            (draft / "tok16").unlink()
            _store(path, _documents(path, file, kind, dtype), draft / "tok32", INT32)
        for written in draft.iterdir():
            sync(written)
        write_seal(draft / SEAL, list(draft.iterdir()))
        claim_folder(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _documents(path: Path, file: IO[bytes], kind: str, dtype: str | None) -> Iterator[Document]:
    file.seek(0)
    if kind in raw.FORMATS:
        return raw.read(path, file, kind, dtype)
    return (npz.read if kind == "npz" else tfrecords.read)(path, file)


def _store(path: Path, documents: Iterator[Document], target: Path, dtype: np.dtype[Any]) -> bool:
    """Write the ids, and beside them the documents' ends. False means that `dtype` is too narrow."""
    count, limit = 0, int(np.iinfo(dtype).max) + 1
    with target.open("wb") as tokens, target.with_name("ends").open("wb") as ends:
        for document in documents:
            for ids in document:
                if (position := first_outside(ids, limit)) is not None:
                    if 0 <= int(ids[position]) <= LARGEST_ID:
                        return False
                    place = f"token {count + position + 1:,}"
                    raise UserError(f"{path} holds {ids[position]} ({place}), which cannot be a token id.")
                tokens.write(ids.astype(dtype).tobytes())
                count += len(ids)
            ends.write(count.to_bytes(8, "little"))
    return True

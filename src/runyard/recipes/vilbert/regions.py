"""A picture's regions, and the cache that holds them: computed once, mapped from the disk."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.base.files import replacing, write_atomic
from runyard.base.readers import restrict
from runyard.base.units import format_duration
from runyard.data.cache import cache_folder, entry_name, readers_in_cache
from runyard.data.pictures.read import Stored
from runyard.data.seals import Stamp, is_intact, seal_beside, stamp_of, write_seal

Regions = NDArray[np.float16]
"""A row for each region: its box (left, top, right, bottom, as shares of the picture), then its features."""

BOX = 4

T = TypeVar("T")

_LAYOUT = 1  # part of every key; raise it when the same picture would give other rows
_SHARD_BYTES = 256 * 2**20
_SHARD_SECONDS = 60.0  # the most work that a kill can lose
_REPORT_SECONDS = 10.0


def join(boxes: ArrayLike, features: ArrayLike) -> Regions:
    with np.errstate(over="ignore"):
        return np.concatenate([np.clip(boxes, 0, 1), features], axis=1, dtype=np.float16, casting="unsafe")


def padded(pictures: Sequence[Regions]) -> tuple[Regions, NDArray[np.bool_]]:
    """(pictures, most regions, columns), and which of those regions are there."""
    counts = np.array([len(regions) for regions in pictures])
    batch = np.zeros((len(pictures), counts.max(), pictures[0].shape[1]), np.float16)
    for row, regions in zip(batch, pictures, strict=True):
        row[: len(regions)] = regions
    return batch, np.arange(counts.max()) < counts[:, None]


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def content_digests(files: Sequence[Stored]) -> list[str]:
    """Remembered by the files' names, sizes and times, so that COCO's 19 GB are not read at each start."""
    stamp = functools.cache(_stamp)
    stamps = hashlib.sha256()
    for file in files:
        stamps.update(ascii((str(file.path), file.member, stamp(file.path))).encode())
    with _writing_cache():
        memo = cache_folder("regions") / f"digests-{stamps.hexdigest()[:32]}.json"
        if is_intact(seal_beside(memo)):
            return msgspec.json.decode(memo.read_bytes(), type=list[str])
        digests = [_content_digest(file) for file in _with_progress(files, len(files), "Checksums of files")]
        write_atomic(memo, msgspec.json.encode(digests))
        write_seal(seal_beside(memo), [memo])
    return digests


def _stamp(path: Path) -> Stamp | None:
    try:
        return stamp_of(path)
    except OSError:  # which reading the file will report
        return None


class _Index(msgspec.Struct):
    """Says what a shard holds. Both are sealed last, and count only from then on."""

    columns: int
    counts: dict[str, int]  # of each key's rows, in their order


class _Entry(NamedTuple):
    shard: str
    columns: int
    start: int
    end: int


class RegionCache:
    """Regions by key, for one way of computing them. Any number of processes may add to it at once."""

    def __init__(self, method: object, originals: Iterable[Path] = ()) -> None:
        readers = readers_in_cache(originals)
        with _writing_cache():
            self._folder = cache_folder("regions", entry_name(ascii((_LAYOUT, method)), readers))
            with contextlib.suppress(PermissionError):  # another member of the group made it
                restrict(self._folder, readers)
        self._entries: dict[str, _Entry] = {}
        self._mapped = functools.lru_cache(maxsize=128)(self._map)  # each mapping holds a file open
        for path in sorted(self._folder.glob("*.json")):
            with contextlib.suppress(OSError, msgspec.DecodeError):  # its pictures are computed again
                shard = path.with_suffix(".f16")
                if not (seal := seal_beside(shard)).exists():
                    continue
                if is_intact(seal):
                    self._adopt(shard, msgspec.json.decode(path.read_bytes(), type=_Index))
                else:
                    for file in (seal, path, shard):
                        file.unlink(missing_ok=True)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Regions:
        shard, columns, start, end = self._entries[key]
        return self._mapped(shard, columns)[start:end]

    def fill(self, computed: Iterable[tuple[str, Regions]], total: int) -> None:
        """What was computed before an error or a signal is kept too."""
        waiting: dict[str, Regions] = {}
        size, since = 0, time.monotonic()
        try:
            for key, regions in _with_progress(computed, total, "Regions of pictures"):
                waiting[key] = regions
                size += regions.nbytes
                if size > _SHARD_BYTES or time.monotonic() - since > _SHARD_SECONDS:
                    full, waiting, size, since = waiting, {}, 0, time.monotonic()
                    self._write(full)
        finally:
            if waiting:
                self._write(waiting)

    def _write(self, pictures: dict[str, Regions]) -> None:
        # The oldest sorts first, and counts.
        shard = self._folder / f"{time.time_ns()}-{os.urandom(4).hex()}.f16"
        index = _Index(
            next(iter(pictures.values())).shape[1], {key: len(rows) for key, rows in pictures.items()}
        )
        with _writing_cache():
            with replacing(shard) as draft, draft.open("wb") as file:
                file.writelines(rows.astype("<f2").tobytes() for rows in pictures.values())
            write_atomic(shard.with_suffix(".json"), msgspec.json.encode(index))
            write_seal(seal_beside(shard), [shard, shard.with_suffix(".json")])
        self._adopt(shard, index)

    def _adopt(self, shard: Path, index: _Index) -> None:
        end = 0
        for key, count in index.counts.items():
            self._entries.setdefault(key, _Entry(shard.name, index.columns, end, end + count))
            end += count

    def _map(self, shard: str, columns: int) -> Regions:
        return np.asarray(np.memmap(self._folder / shard, "<f2", mode="r")).reshape(-1, columns)


def _with_progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Plain lines, so that they read as well in a log as on a terminal."""
    started = reported = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if (now := time.monotonic()) - reported > _REPORT_SECONDS:
            left = format_duration((now - started) / done * (total - done))
            notice(f"{label}: {done:,} of {total:,}, {left} left")
            reported = now


def _content_digest(stored: Stored) -> str:
    try:
        with stored.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
    except Exception as error:  # a damaged zip can raise anything
        raise UserError(f"cannot read {stored}: {getattr(error, 'strerror', None) or error}.") from None


@contextlib.contextmanager
def _writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunyardError(
            f"could not write {error.filename}: {error.strerror}. Set RUNYARD_CACHE to use another folder."
        ) from None

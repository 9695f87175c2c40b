"""Local copies of data at URLs, kept in the cache and fetched again only when the source has changed."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from runyard.base import storage
from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.base.files import replacing, write_atomic
from runyard.base.places import SEAL
from runyard.base.readers import restrict
from runyard.base.storage import FileInfo, NotFound, StorageError, shown
from runyard.base.units import format_size
from runyard.data.cache import cache_folder
from runyard.data.seals import is_intact, seal_beside, write_seal

_TRIES = 3
_WAIT_WITH_A_COPY_SECONDS = 15.0  # cloud clients would retry for minutes on a machine that is offline

T = TypeVar("T")


class _Receipt(msgspec.Struct, frozen=True):
    """Ties a copy to the version that it was made from."""

    remote_size: int | None
    version: str
    size: int
    modified_ns: int

    @classmethod
    def of(cls, source: FileInfo, copy: Path) -> "_Receipt":
        status = copy.stat()
        return cls(source.size, source.version, status.st_size, status.st_mtime_ns)


def fetch(url: str) -> list[Path]:
    """Copies of the file at `url`, or of those that it matches, sorted by name.

    Copies keep their names, and the files of one remote folder share a local one.
    """
    try:
        return _fetch(url)
    except OSError as error:
        raise RunyardError(
            f"could not keep {shown(url)} in the cache: {error}. Set RUNYARD_CACHE to use another folder."
        ) from None


def fetched_folder(url: str, fetch_it: Callable[[], Path]) -> Path:
    """The local folder that `fetch_it` makes of the URL. Offline, the one that it made last."""
    note = cache_folder("downloads") / f"{_digest(url + _holder(url))}.folder.json"
    earlier = _read(note, str) if _is_offline() else None
    if earlier and os.path.isdir(earlier) and all(map(is_intact, Path(earlier).glob(f".*{SEAL}"))):
        return Path(earlier)
    folder = fetch_it()
    write_atomic(note, msgspec.json.encode(str(folder)))
    return folder


def _is_offline() -> bool:
    """As in a cluster's job, whose submission fetched what it needs."""
    return os.environ.get("RUNYARD_OFFLINE") == "1"


def _fetch(url: str) -> list[Path]:
    listing = cache_folder("downloads") / f"{_digest(url + _holder(url))}.listing.json"
    earlier = [listing.parent / name for name in _read(listing, list[str]) or []]
    has_copy = bool(earlier) and all(_receipt_of(copy) for copy in earlier)
    if has_copy and _is_offline():
        return earlier
    try:
        sources = storage.matching(url, _WAIT_WITH_A_COPY_SECONDS if has_copy else None)
    except NotFound as error:
        raise UserError(str(error)) from None
    except StorageError as error:
        if not has_copy:
            raise
        notice(f"warning: {error} Using the copy in the cache, which may be out of date.")
        return earlier
    if not sources:
        raise UserError(f"no file matches {shown(url)}.")
    copies = [_copy(source) for source in sources]
    if copies != earlier:
        write_atomic(listing, msgspec.json.encode([str(copy.relative_to(listing.parent)) for copy in copies]))
    return copies


def _copy(source: FileInfo) -> Path:
    copy = _place(source.url)
    is_checkable = source.size is not None or bool(source.version)
    if is_checkable and (receipt := _receipt_of(copy)) and receipt == _Receipt.of(source, copy):
        return copy
    notice(f"downloading {shown(source.url)}" + (f" ({format_size(source.size)})" if source.size else ""))
    for _ in range(_TRIES - 1):
        with contextlib.suppress(StorageError):
            return _download(source.url, copy)
    return _download(source.url, copy)


def _download(url: str, copy: Path) -> Path:
    with replacing(copy) as draft:
        source = storage.describe(url)
        storage.download(url, draft)
        if source.size not in (None, size := draft.stat().st_size):
            raise StorageError(f"cannot download {shown(url)}: {size:,} of {source.size:,} bytes arrived.")
        if storage.describe(url) != source:
            raise StorageError(f"cannot download {shown(url)}: it changed while it was being read.")
        receipt = _Receipt.of(source, draft)
    write_seal(seal_beside(copy), [copy])
    write_atomic(_receipt_path(copy), msgspec.json.encode(receipt))
    return copy


def _place(url: str) -> Path:
    """Named after the source, so that an error about the copy says which file is meant."""
    folder, _, name = shown(url).rpartition("/")
    query = url.partition("?")[2] if storage.is_web(url) else ""
    label = re.sub(r"[^A-Za-z0-9.-]+", "_", folder)[-80:]
    place = cache_folder("downloads", f"{label}-{_digest(f'{folder}?{query}{_holder(url)}')}")
    restrict(place, "owner" if _holder(url) else "all")
    return place / (name.strip(".") or "index")


def _holder(url: str) -> str:
    """What a bucket, a password or a signed link gives to one user is kept for that user alone."""
    return "" if storage.is_web(url) and shown(url) == url else f" user {os.getuid()}"


def _receipt_of(copy: Path) -> _Receipt | None:
    """The receipt, if the copy is still the file that it was written for."""
    if (receipt := _read(_receipt_path(copy), _Receipt)) and is_intact(seal_beside(copy)):
        status = copy.stat()
        if (status.st_size, status.st_mtime_ns) == (receipt.size, receipt.modified_ns):
            return receipt
    return None


def _receipt_path(copy: Path) -> Path:
    return copy.with_name(f".{_digest(copy.name)}.json")


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]

"""What folders hold, by name. A crowded one is listed once, and then costs a `stat` until it changes."""

import contextlib
import hashlib
import itertools
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from runyard.base.files import write_atomic
from runyard.base.places import cache_dir
from runyard.base.version import VERSION
from runyard.store.snapshots import is_source

_WORTH_REMEMBERING = 32  # entries
_SETTLED_NANOSECONDS = 2 * 10**9  # a second change within one tick of a file system's clock leaves no mark


class Listing(NamedTuple):
    inode: int
    changed: int  # the folder's ctime, which no program can set
    size: int  # its entries of all kinds
    folders: list[str]
    links: dict[str, str]  # what each says
    sources: list[str]  # with .gitignore
    owner: list[int]  # and group


class Listings:
    """Those of one project's folders and surroundings."""

    def __init__(self, root: Path) -> None:
        key = os.fsencode(f"{VERSION} {os.getuid()} {os.path.realpath(root)}")
        self._path = cache_dir() / "listings" / f"{hashlib.sha256(key).hexdigest()[:32]}.listings"
        self._remembered: dict[str, Listing] = {}
        self._current: dict[str, Listing] = {}
        self._has_news = False
        with contextlib.suppress(OSError):
            checksum, _, content = self._path.read_bytes().partition(b"\n")
            if checksum == _checksum(content):
                self._remembered = {folder: Listing(*row) for folder, row in json.loads(content).items()}

    def of(self, folder: str, limit: int | None = None) -> Listing | None:
        """None if it cannot be listed, or has more entries than `limit`."""
        try:
            listing = self._current.get(folder) or self._look_at(folder, limit)
        except OSError:
            return None
        return listing if limit is None or listing.size <= limit else None

    def save(self) -> None:
        if self._has_news:
            content = json.dumps(self._remembered).encode()  # which, unlike msgspec, takes any file's name
            with contextlib.suppress(OSError):  # they are listed again
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomic(self._path, _checksum(content) + b"\n" + content, "owner")
            self._has_news = False

    def _look_at(self, folder: str, limit: int | None) -> Listing:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # on NFS, this asks for fresh times
        try:
            status, listing = os.fstat(descriptor), self._remembered.get(folder)
            if listing is None or (listing.inode, listing.changed) != (status.st_ino, status.st_ctime_ns):
                is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
                listing = _list(descriptor, status, limit)
                if limit is not None and listing.size > limit:
                    return listing
                if is_settled and listing.size >= _WORTH_REMEMBERING:
                    self._remembered[folder], self._has_news = listing, True
        finally:
            os.close(descriptor)
        self._current[folder] = listing
        return listing


def _list(descriptor: int, status: os.stat_result, limit: int | None) -> Listing:
    size, folders, links, sources = 0, [], {}, []
    with os.scandir(descriptor) as entries:
        for entry in itertools.islice(entries, None if limit is None else max(limit, 0) + 1):
            size += 1
            if entry.is_symlink():
                with contextlib.suppress(FileNotFoundError):
                    links[entry.name] = os.readlink(entry.name, dir_fd=descriptor)
            elif entry.is_dir():
                folders.append(entry.name)
            elif is_source(entry.name) or entry.name == ".gitignore":
                sources.append(entry.name)
    owner = [status.st_uid, status.st_gid]
    return Listing(status.st_ino, status.st_ctime_ns, size, sorted(folders), links, sorted(sources), owner)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()

"""Checksums of cached files, so that damage is found before they are used."""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from runyard.base.console import notice
from runyard.base.files import file_digest, write_atomic
from runyard.base.places import SEAL

_TRUSTED_SECONDS = 7 * 24 * 3600  # a failing disk changes bytes, and leaves the stamp as it was

Stamp = tuple[int, int, int, int]


class _Seal(msgspec.Struct):
    checked: float
    files: dict[str, tuple[str, Stamp]]  # by path from the seal's folder: the checksum and the stamp


def stamp_of(path: Path) -> Stamp:
    """Every write changes it, since no program can set a file's change time."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def seal_beside(file: Path) -> Path:
    return file.with_name(f".{file.name[-200:]}{SEAL}")


def write_seal(seal: Path, files: Iterable[Path]) -> None:
    """The files must have their final names, since a rename changes a stamp."""
    write_known_seal(seal, {file: (file_digest(file), stamp_of(file)) for file in files})


def write_known_seal(seal: Path, files: Mapping[Path, tuple[str, Stamp]]) -> None:
    """For files whose checksums and stamps have just been taken."""
    described = {os.path.relpath(file, seal.parent): facts for file, facts in files.items()}
    write_atomic(seal, msgspec.json.encode(_Seal(time.time(), described)))


def is_intact(seal: Path, *, quiet: bool = False) -> bool:
    """Whether the files are as they were sealed. Only those that may have changed are read."""
    try:
        before = msgspec.json.decode(seal.read_bytes(), type=_Seal)
        is_due = abs(time.time() - before.checked) > _TRUSTED_SECONDS
        after = _Seal(time.time() if is_due else before.checked, {})
        for name, (sha256, stamp) in before.files.items():
            now = stamp_of(file := seal.parent / name)
            if (is_due or now != stamp) and file_digest(file) != sha256:
                if not quiet:
                    notice(f"warning: {file} in the cache is damaged, so it is made again.")
                return False
            after.files[name] = sha256, now
    except (OSError, ValueError, msgspec.DecodeError):
        return False
    if after != before:
        with contextlib.suppress(OSError):  # the cache may be another user's
            write_atomic(seal, msgspec.json.encode(after))
    return True

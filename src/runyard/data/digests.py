"""Checksums of many or large files, remembered so that unchanged files are read once."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import file_digest, write_atomic
from runyard.base.places import cache_dir
from runyard.data.cache import cache_folder
from runyard.data.seals import stamp_of

_SETTLED_NS = 2 * 10**9  # a file that is younger may change again within one tick of its file system's clock


def digest_of_files(files: Mapping[str, Path]) -> str:
    """Depends on the keys and on the files' contents, not on their places or times."""
    try:
        return _remembered(dict(sorted(files.items())))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from None


def _remembered(files: Mapping[str, Path]) -> str:
    stamps, newest = hashlib.sha256(), 0
    for name, file in files.items():
        *_, changed = stamp = stamp_of(file)
        stamps.update(ascii((name, str(file), stamp)).encode())
        newest = max(newest, changed)
    is_settled = time.time_ns() - newest > _SETTLED_NS
    memo = cache_dir() / "digests" / f"{stamps.hexdigest()}.sha256"
    with contextlib.suppress(OSError):
        remembered = memo.read_bytes()
        if re.fullmatch(rb"[0-9a-f]{64}", remembered):  # as text, so that zeroed bytes show
            return remembered.decode()
    contents = hashlib.sha256()
    for name, file in files.items():
        contents.update(os.fsencode(f"{name}\0{file_digest(file)}\0"))
    if is_settled:
        with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
            write_atomic(cache_folder("digests") / memo.name, contents.hexdigest().encode())
    return contents.hexdigest()

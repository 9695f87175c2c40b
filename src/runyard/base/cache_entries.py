"""Tells what runyard put in the cache from all else, since RUNYARD_CACHE may name a folder of the user's."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from runyard.base.files import is_temporary_name
from runyard.base.places import SEAL

SHELVES = (
    "chat",
    "containers",
    "converted",
    "digests",
    "downloads",
    "huggingface",
    "images",
    "listings",
    "regions",
    "searched",
    "sentences",
    "tokenizers",
    "tokens",
)

_KEY = "[0-9a-f]{32}"
# A folder is runyard's if it has the first kind of name, and holds something of the second.
_FOLDERS = {
    _KEY: rf".*{re.escape(SEAL)}|sizes\.json|tok16|tok32|\d{{19}}-[0-9a-f]{{8}}\.f16",
    r".*-[0-9a-f]{16}": r"\.[0-9a-f]{16}\.json",
    r"writer-\d{6}-[0-9a-f]+-step-\d{8,}": r"manifest\.json",
}
_FILES = {
    "containers": r"[0-9a-f]{24}\.sif",
    "digests": r"[0-9a-f]{64}\.sha256",
    "downloads": r"[0-9a-f]{16}\.(?:folder|listing)\.json",
    "listings": rf"{_KEY}\.listings",
    "regions": rf"digests-{_KEY}\.json|shapes-\d+-\d+\.\d+\.\d+\.zip",
    "searched": rf"{_KEY}\.checksums",
}


def entries_on(shelf: Path) -> Iterator[Path]:
    """What runyard made in one of the cache's `SHELVES`, but for drafts that may still be written to."""
    for entry in sorted(shelf.iterdir()) if shelf.is_dir() else ():
        with contextlib.suppress(OSError):  # removed just now, or not ours to read
            if not entry.is_symlink() and _is_ours(entry):
                yield entry


def is_abandoned_draft(path: Path) -> bool:
    if not (is_temporary_name(path.name) or re.fullmatch(r"\.import\w{8}\.tmp", path.name)):
        return False
    inside = list(path.iterdir()) if path.is_dir() else []
    return time.time() - max(each.lstat().st_mtime for each in (path, *inside)) > 3600


def _is_ours(entry: Path) -> bool:
    if is_abandoned_draft(entry):
        return True
    if not entry.is_dir():
        pattern = _FILES.get(entry.parent.name)
        return entry.name.endswith(SEAL) or bool(pattern and re.fullmatch(pattern, entry.name))
    names = os.listdir(entry)
    if entry.parent.name == "huggingface":  # a model's folder, to which other programs may have added
        blobs = [name for name in os.listdir(entry / "blobs") if not name.startswith(".")]
        return bool(blobs) and all((entry / "blobs" / f".{name}{SEAL}").exists() for name in blobs)
    return any(
        re.fullmatch(own, entry.name) and any(re.fullmatch(held, name) for name in names)
        for own, held in _FOLDERS.items()
    )

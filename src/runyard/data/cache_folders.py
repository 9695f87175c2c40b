"""Folders in the cache that several processes fill at once, and that a kill may leave drafts in."""

import contextlib
import time
from pathlib import Path

from runyard.base.files import remove_tree
from runyard.base.places import cache_dir

_ABANDONED_AFTER_SECONDS = 3600


def cache_folder(*names: str) -> Path:
    """Make a folder in the cache, and clear it of the drafts that nobody is writing any more."""
    folder = cache_dir().joinpath(*names)
    folder.mkdir(parents=True, exist_ok=True)
    for draft in folder.glob(".*.tmp"):
        with contextlib.suppress(OSError):  # its writer has just finished, or another process is clearing
            last_write = max(path.stat().st_mtime for path in (draft, *draft.glob("*")))
            if time.time() - last_write > _ABANDONED_AFTER_SECONDS:
                remove_tree(draft) if draft.is_dir() else draft.unlink()
    return folder

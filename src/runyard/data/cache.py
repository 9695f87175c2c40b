"""Work on a user's data that is done once, and kept in a cache folder that several processes may fill."""

import contextlib
import hashlib
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from runyard.base.errors import RunyardError
from runyard.base.files import claim_folder, remove_tree, sync, temporary_name
from runyard.base.places import cache_dir

_SIZES = "sizes.json"


def cached_folder(shelf: str, key: str, fill: Callable[[Path], None], what: str) -> Path:
    """The folder for `key`, filled if need be. It appears whole, and the first writer wins.

    `key` must hold all that the contents depend on. `what` names the data in an error.
    """
    entry = cache_dir() / shelf / hashlib.sha256(key.encode()).hexdigest()[:32]
    draft = temporary_name(entry)
    try:
        if entry.exists():
            if _is_whole(entry):
                return entry
            remove_tree(entry)
        cache_folder(shelf)
        draft.mkdir()
        fill(draft)
        (draft / _SIZES).write_text(json.dumps(_sizes(draft)))
        for file in draft.iterdir():
            sync(file)
        claim_folder(draft, entry)
    except OSError as error:
        raise RunyardError(
            f"could not prepare {what} in {entry.parent}: {error.strerror or error}. "
            "RUNYARD_CACHE chooses another folder."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return entry


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.name != _SIZES}


def _is_whole(entry: Path) -> bool:
    try:
        return json.loads((entry / _SIZES).read_text()).items() <= _sizes(entry).items()
    except (OSError, ValueError):
        return False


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

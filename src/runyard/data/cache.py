"""Work on a user's data that is done once, and kept in a cache folder that several processes may fill."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from runyard.base.cache_entries import is_abandoned_draft
from runyard.base.errors import RunyardError
from runyard.base.files import claim_folder, remove_tree, sync, temporary_name
from runyard.base.places import SEAL, cache_dir
from runyard.base.readers import Readers, readers_of_all, restrict
from runyard.data.seals import is_intact, write_seal


def cached_folder(
    shelf: str, key: str, fill: Callable[[Path], None], what: str, readers: Readers = "all"
) -> Path:
    """The folder for `key`, filled if it is missing or damaged. The first writer wins.

    `key` must hold all that the contents depend on. `what` names the data in an error. Where it is made
    from a user's files, `readers` is `readers_in_cache` of them.
    """
    entry = cache_dir() / shelf / entry_name(key, readers)
    draft = temporary_name(entry)
    try:
        if entry.exists():
            if is_intact(entry / SEAL):
                return entry
            remove_tree(entry)
        cache_folder(shelf)
        draft.mkdir()
        restrict(draft, readers)
        fill(draft)
        for file in draft.iterdir():
            sync(file)
        write_seal(draft / SEAL, list(draft.iterdir()))
        claim_folder(draft, entry)
    except OSError as error:
        raise RunyardError(
            f"could not prepare {what} in {entry.parent}: {error.strerror or error}. "
            "Set RUNYARD_CACHE to use another folder."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return entry


def readers_in_cache(originals: Iterable[Path]) -> Readers:
    return readers_of_all(originals, cache_dir() / "entry")


def entry_name(key: str, readers: Readers) -> str:
    """Users who share a cache may each have a private copy of the same data."""
    if readers != "all":
        key += f" user {os.getuid()}" if readers == "owner" else f" group {readers}"
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def cache_folder(*names: str) -> Path:
    """Make a folder in the cache, and clear it of the drafts that nobody is writing any more."""
    folder = cache_dir().joinpath(*names)
    folder.mkdir(parents=True, exist_ok=True)
    for draft in folder.glob(".*.tmp"):
        with contextlib.suppress(OSError):  # its writer has just finished, or another process is clearing
            if is_abandoned_draft(draft):
                remove_tree(draft) if draft.is_dir() else draft.unlink()
    return folder

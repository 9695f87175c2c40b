"""Finds what a snapshot left out and has changed since, by the times of change that no program can set."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from runyard.launch.project.listings import Listings
from runyard.launch.project.scan import is_junk
from runyard.launch.project.survey import entries
from runyard.store.snapshots import Snapshot, is_log

_MAX_FILES = 10_000  # in a left-out folder; past that, a file counts only if added, removed or replaced
_MAX_FOLDERS = 100_000


def changed_since(time: float, snapshot: Snapshot, root: Path, skipped: Collection[str]) -> list[str]:
    """Paths relative to `root`. A folder is among them if it has lost an entry. `skipped` are absolute."""
    listings, changed = Listings(root), set()

    def is_newer(path: str) -> bool:
        with contextlib.suppress(OSError):
            return os.lstat(path).st_ctime > time
        return False

    def counts(path: str) -> bool:
        is_recorded = path.removeprefix(f"{root}/") in snapshot.files
        return not (is_recorded or is_log(path) or is_junk(os.path.basename(path)) or path in skipped)

    files = [name for name in snapshot.linked if os.path.isfile(root / name)]
    for top in filter(counts, (str(root / name) for name in (*snapshot.data, *files))):
        if os.path.islink(top) or not os.path.isdir(top):
            if is_newer(top if os.path.lexists(top) else os.path.dirname(top)):
                changed.add(top)
            continue
        sizes = dict(_folders_below(top, listings, counts))
        is_small = sum(sizes.values()) <= _MAX_FILES
        for folder in sizes:
            has_other_entries = is_newer(folder)
            found = entries(Path(folder), _MAX_FILES) if is_small or has_other_entries else []
            newer = [entry.path for entry in found if is_newer(entry.path)]
            changed.update(path for path in newer if counts(path) and path not in sizes)
            changed.update([folder] if has_other_entries and not newer else [])
    return sorted(os.fsencode(os.path.relpath(path, root)).decode(errors="replace") for path in changed)


def _folders_below(top: str, listings: Listings, counts: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
    """With their numbers of entries, nearest first."""
    folders = [top]
    for folder in folders:
        if (listing := listings.of(folder)) is not None:
            yield folder, listing.size
            inner = listing.folders[: _MAX_FOLDERS - len(folders)]
            folders += filter(counts, (f"{folder}/{name}" for name in inner))

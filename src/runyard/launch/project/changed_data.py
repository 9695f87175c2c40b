"""Finds what a snapshot left out and has changed since, by the times of change that no program can set."""

import collections
import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from runyard.launch.project.scan import is_junk
from runyard.store.snapshots import Snapshot, is_log


def look_for_changes(
    span: tuple[float, float], snapshot: Snapshot, root: Path, skipped: Collection[str]
) -> Iterator[str | None]:
    """A step for each file, nearest first, which is its path from `root` if it last changed within `span`.

    A folder counts if it has lost an entry. `skipped` are absolute.
    """

    def has_changed(path: str) -> bool:
        try:
            return span[0] < os.lstat(path).st_ctime <= span[1]
        except OSError:
            return False

    def counts(path: str) -> bool:
        is_recorded = path.removeprefix(f"{root}/") in snapshot.files
        return not (is_recorded or is_log(path) or is_junk(os.path.basename(path)) or path in skipped)

    def shown(path: str) -> str:
        return os.fsencode(os.path.relpath(path, root)).decode(errors="replace")

    files = [name for name in snapshot.linked if os.path.isfile(root / name)]
    folders: collections.deque[str] = collections.deque()
    for top in filter(counts, (str(root / name) for name in (*snapshot.data, *files))):
        if os.path.isdir(top) and not os.path.islink(top):
            folders.append(top)
        else:
            yield shown(top) if has_changed(top if os.path.lexists(top) else os.path.dirname(top)) else None
    while folders:
        folder = folders.popleft()
        is_unexplained = has_changed(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                is_new, is_folder = has_changed(entry.path), entry.is_dir(follow_symlinks=False)
                is_unexplained &= not is_new
                if is_folder and counts(entry.path):
                    folders.append(entry.path)
                yield shown(entry.path) if is_new and not is_folder and counts(entry.path) else None
        yield shown(folder) if is_unexplained else None

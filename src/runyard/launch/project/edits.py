"""Finds the source files that are no longer in the project as a snapshot recorded them."""

import os
import stat
from collections.abc import Collection
from pathlib import Path

from runyard.base.files import file_digest
from runyard.store.snapshots import Snapshot, is_settings, is_source

_Stamp = tuple[int, int, int]


def code_files(snapshot: Snapshot, root: Path, shared: Collection[str]) -> list[str]:
    """The programs and their settings, of which the run has a copy of its own."""
    skipped = tuple(f"{os.path.relpath(path, root)}/" for path in shared)
    return [
        name
        for name, entry in snapshot.files.items()
        if is_source(name)
        or is_settings(name)
        or name.endswith((".sbatch", ".slurm"))
        or (entry.executable and "." not in os.path.basename(name))
        if not f"{name}/".startswith(skipped)
    ]


def code_folders(snapshot: Snapshot, root: Path, shared: Collection[str]) -> set[str]:
    """The project and the folders on the way to those files, as what follows `root` in their paths."""
    folders = {""}
    for name in code_files(snapshot, root, shared):
        folder = f"/{name}".rpartition("/")[0]
        while folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    return folders


class Edits:
    def __init__(self, snapshot: Snapshot, root: Path, shared: Collection[str]) -> None:
        self._snapshot, self._root = snapshot, root
        self._names = [name for name in code_files(snapshot, root, shared) if name not in snapshot.redacted]
        self._stamps: dict[str, _Stamp | None] = {}

    def news(self) -> list[str]:
        """Those that differ, and have changed since the last call. Some may not be recorded at all."""
        found = []
        for name in self._names:
            stamp = self._stamp(name)
            if name not in self._stamps or self._stamps[name] != stamp:
                self._stamps[name] = stamp
                found += self._successors(name) if stamp is None else [name] * self._differs(name)
        return found

    def _stamp(self, name: str) -> _Stamp | None:
        try:
            status = os.lstat(f"{self._root}/{name}")
        except OSError:
            return None
        return (status.st_ino, status.st_size, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None

    def _differs(self, name: str) -> bool:
        try:
            return file_digest(self._root / name) != self._snapshot.files[name].sha256
        except OSError:  # nor could the job read it
            return False

    def _successors(self, gone: str) -> list[str]:
        """A module that has become a package, or the reverse, is still imported under its name."""
        if not gone.endswith(".py"):
            return []
        module = gone.removesuffix(".py").removesuffix("/__init__")
        names = (f"{module}.py", f"{module}/__init__.py")
        return [name for name in names if name not in self._snapshot.files and self._stamp(name)]

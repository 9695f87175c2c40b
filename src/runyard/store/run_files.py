"""What a command wrote: the files in its working folder that runyard did not put there, and its output."""

import contextlib
import fnmatch
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from runyard.base.errors import UserError, did_you_mean
from runyard.base.files import file_digest, file_stamp, walk_files, write_atomic
from runyard.store import records
from runyard.store.privacy import refuse_closed
from runyard.store.records import DamagedRecord, Record
from runyard.store.run import Attempt, Run
from runyard.store.snapshots import Snapshot, Snapshots

Isolation = Literal["overlay", "links", "landlock", "copies"]
"""What keeps a job's writes from the originals, best first."""
OUTPUT = "$RUNYARD_OUTPUT"


class WorkContents(Record, kw_only=True):
    """`work.json`. Paths are relative to `WorkFolder.top`, but for `project`."""

    snapshot: str
    project: str  # the copy of the project's root, relative to `work`
    filled: int | None = None  # the modification time, in seconds, that copies of the code are given
    isolation: Isolation | None = None  # of the last attempt
    # What is attached for the length of an attempt:
    links: dict[str, str] = {}  # their targets
    read_only: dict[str, str] = {}  # those of the targets that show an original, and that original
    copies: dict[str, tuple[int, int]] = {}  # their sizes and modification times
    folders: list[str] = []
    guarded: list[str] = []  # the originals that are mounted for those links, or that Landlock also guards
    ends: list[str] = []  # originals that are read-only in place, since links in those mounts lead there
    followed: list[str] = []  # the originals in whose read-only view links work
    # What the job did, as of its last orderly end:
    deleted: list[str] = []
    changed: dict[str, str] | None = None  # recorded files that it wrote, with their digests


@dataclass(frozen=True)
class WorkFolder:
    """In a run's folder; or in an attempt's, once a later attempt has started over."""

    holder: Path

    @property
    def tree(self) -> Path:
        """Stands for `/`, so that a relative path stays inside however far up it goes."""
        return self.holder / "tree"

    @property
    def work(self) -> Path:
        """A link to the folder of `tree` that holds the project. In 0.1.0 it is a folder, and the top."""
        return self.holder / "work"

    @property
    def output(self) -> Path:
        return self.holder / "output"

    @property
    def state_path(self) -> Path:
        return self.holder / "work.json"

    @property
    def top(self) -> Path:
        return self.tree if self.work.is_symlink() else self.work

    def contents(self) -> WorkContents | None:
        try:
            return records.read(self.state_path, WorkContents)
        except DamagedRecord as damage:
            with contextlib.suppress(OSError, ValueError, msgspec.ValidationError):
                return msgspec.convert(json.loads(self.state_path.read_bytes()), WorkContents)
            records.pass_over(str(damage))
            return None

    def save(self, contents: WorkContents) -> None:
        """Through `json`, since msgspec takes no file name whose bytes are not UTF-8."""
        write_atomic(self.state_path, json.dumps(msgspec.to_builtins(contents)).encode())

    def project(self, contents: WorkContents) -> Path:
        above = self.holder / os.readlink(self.work) if self.work.is_symlink() else self.work
        return above / contents.project


@dataclass(frozen=True)
class WrittenFile:
    path: str  # relative to where the job started, or beginning with `$RUNYARD_OUTPUT/`
    size: int
    location: Path


def folder_of(run: Run, attempt: Attempt | None) -> WorkFolder:
    """Where the files that the attempt wrote are today."""
    later = [other for other in run.attempts() if attempt is not None and other.number >= attempt.number]
    set_aside = (WorkFolder(other.path) for other in later)
    return next(
        (one for one in set_aside if one.output.exists() or one.state_path.exists()), WorkFolder(run.path)
    )


def written_files(run: Run, attempt: Attempt | None = None) -> list[WrittenFile]:
    """The run's files today, or those of an `attempt` together with the attempts that continued it."""
    folder = folder_of(run, attempt)
    named = [(f"{OUTPUT}/{path.relative_to(folder.output)}", path) for path in walk_files(folder.output)]
    record = run.record()
    if record.code is not None and (contents := folder.contents()) is not None:
        start = folder.project(contents) / os.path.relpath(record.job.directory, record.code.root)
        snapshot = Snapshots(run.path.parent).read(contents.snapshot)
        named += [(os.path.relpath(path, start), path) for path in _own_files(folder, contents, snapshot)]
    return [WrittenFile(name, file_stamp(path)[0], path) for name, path in sorted(named)]


class FileFinder:
    """Lists each run's files once, however many are looked for."""

    def __init__(self) -> None:
        self._times: dict[str, dict[str, tuple[int, Path]]] = {}

    def find(self, run: Run, pattern: str) -> Path:
        """Where the file or folder with that path is. Of a glob's matches, the one that was written last."""
        if run.folder not in self._times:
            self._times[run.folder] = _times_and_locations(run)
        times, wanted = self._times[run.folder], os.path.normpath(pattern)
        for one in (wanted, os.path.normpath(f"{OUTPUT}/{wanted}")):
            if matches := [one] if one in times else [name for name in times if _fits(name, one)]:
                return times[max(matches, key=lambda name: (times[name][0], len(name), name))][1]
        refuse_closed(run)
        hint = did_you_mean(wanted, times) or f"To list its files: runyard files {run.id}"
        raise UserError(f"run {run.id} wrote no {pattern}. {hint}")


def _times_and_locations(run: Run) -> dict[str, tuple[int, Path]]:
    times: dict[str, tuple[int, Path]] = {}
    for file in written_files(run):
        name, location, time = file.path, file.location, file.location.lstat().st_mtime_ns
        while name and os.path.basename(name) != "..":  # a folder is as new as its newest file
            times[name] = max(times.get(name, (0, location)), (time, location))
            name, location = os.path.dirname(name), location.parent
    return times


def _fits(name: str, pattern: str) -> bool:
    """As in a shell, `*` stops at a slash; `**` stands for any folders."""
    folder, stars, rest = pattern.partition("**/")
    if stars:
        parts, depth = name.split("/"), folder.count("/")
        ends = ("/".join([*parts[:depth], *parts[at:]]) for at in range(depth, len(parts)))
        return any(_fits(end, folder + rest) for end in ends)
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


def is_as_recorded(copy: Path, sha256: str, filled: int | None) -> bool:
    """Whether a copy of the code was never written to. A job may write the same bytes, and they are its."""
    try:
        status = copy.lstat()
    except OSError:
        return False
    is_old = filled is None or int(status.st_mtime) == filled
    return stat.S_ISREG(status.st_mode) and is_old and file_digest(copy) == sha256


def _own_files(folder: WorkFolder, contents: WorkContents, snapshot: Snapshot) -> Iterator[Path]:
    top, project = folder.top, folder.project(contents)
    for path in walk_files(top):
        name, in_project = str(path.relative_to(top)), os.path.relpath(path, project)
        if path.parent.name == "__pycache__":
            continue
        if path.is_symlink():
            is_own = os.readlink(path) not in (contents.links.get(name), snapshot.links.get(in_project))
        elif not path.is_file() or contents.copies.get(name) == file_stamp(path):
            is_own = False
        else:
            entry = snapshot.files.get(in_project)
            is_own = entry is None or not is_as_recorded(path, entry.sha256, contents.filled)
        if is_own:
            yield path

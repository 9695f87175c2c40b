"""A run's private working folder: a copy of the snapshot, with the project's data lent to it."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from runyard.base.files import file_digest, file_stamp, walk_files
from runyard.launch.project.excluded_files import ExcludedFiles
from runyard.spec.job import Command
from runyard.spec.secrets import Secrets
from runyard.spec.shell_quoting import quote_after
from runyard.store import records
from runyard.store.records import Code, Record
from runyard.store.run import Run
from runyard.store.snapshots import Snapshot, Snapshots


class _Contents(Record, kw_only=True):
    """Paths are relative to the working folder."""

    snapshot: str
    project: str  # the copy of the project's root
    # What is on loan:
    links: dict[str, str] = {}  # their targets
    copies: dict[str, tuple[int, int]] = {}  # their sizes and modification times
    folders: list[str] = []


class Workspace:
    def __init__(self, run: Run, code: Code) -> None:
        assert code.snapshot is not None
        self._run = run
        self._name = code.snapshot
        self._store = Snapshots(run.path.parent)
        self._snapshot = self._store.read(code.snapshot)
        self._state_path = run.path / "work.json"
        self.root = Path(code.root)

    @classmethod
    def of(cls, run: Run, code: Code | None) -> "Workspace | None":
        """None for a built-in recipe, and for a job that runs in place."""
        return cls(run, code) if code is not None and code.snapshot is not None else None

    @functools.cached_property
    def _contents(self) -> _Contents | None:
        return records.read_if_whole(self._state_path, _Contents)

    @property
    def project(self) -> Path:
        assert self._contents is not None
        return self._run.work_dir / self._contents.project

    def mirror_of(self, path: str | Path) -> Path:
        return Path(os.path.normpath(self.project / os.path.relpath(path, self.root)))

    def fill(self, named: Iterable[str] = ()) -> None:
        """Put the snapshot's files in place. Whatever the job wrote is kept."""
        if self._contents is None:
            climbs = [os.path.relpath(path, self.root).split(os.sep).count("..") for path in named]
            project = Path(*self.root.parts[1:][-max([1, *climbs]) :] or ["project"])
            self._save(_Contents(snapshot=self._name, project=str(project)))
        elif self._contents.snapshot != self._name:
            self._remove_outdated(self._store.read(self._contents.snapshot))
            self._save(replace(self._contents, snapshot=self._name))
        for folder in ["", *self._snapshot.folders]:
            self._store.make_folder(self._snapshot, folder, self.project / folder)
        for path, entry in self._snapshot.files.items():
            if not os.path.lexists(target := self.project / path):
                self._store.copy_out(entry, target, self.root / path)
        for path, destination in self._snapshot.links.items():
            with contextlib.suppress(FileExistsError):
                (self.project / path).symlink_to(destination)

    def attach_excluded(self, named: list[str], secrets: Secrets, revealed: dict[str, bytes]) -> None:
        """Make visible what the snapshot leaves out, the project's neighbours, and the `named` paths."""
        assert self._contents is not None
        excluded = ExcludedFiles(self.mirror_of, secrets)
        for path, content in revealed.items():
            if self._is_untouched(path, self._snapshot):
                copy = self.project / path
                copy.chmod(0o700 if self._snapshot.files[path].executable else 0o600)
                copy.write_bytes(content)
                excluded.copies.append(copy)
        for path in self._snapshot.linked:
            excluded.link(self.root / path)
        for path in self._snapshot.data:
            excluded.mirror(self.root / path)
        for source in map(Path, named):
            if source.is_relative_to(self.root) and not os.path.lexists(self.mirror_of(source)):
                excluded.mirror(source)
        for folder in self.root.parents[: len(Path(self._contents.project).parts)]:
            excluded.link_neighbours(folder, named, self._run.path.parent)
        excluded.place_files()
        inside = functools.partial(os.path.relpath, start=self._run.work_dir)
        links = {inside(path): os.readlink(path) for path in excluded.links}
        copies = {inside(path): file_stamp(path) for path in excluded.copies}
        self._save(
            replace(self._contents, links=links, copies=copies, folders=list(map(inside, excluded.folders)))
        )

    def detach_excluded(self) -> None:
        """Remove what was lent and is still as it was."""
        if (contents := self._contents) is None:
            return
        work = self._run.work_dir
        for name, target in contents.links.items():
            if (work / name).is_symlink() and os.readlink(work / name) == target:
                (work / name).unlink()
        for name, stamp in contents.copies.items():
            if not (work / name).is_symlink() and file_stamp(work / name) == stamp:
                (work / name).unlink(missing_ok=True)
        for name in reversed(contents.folders):
            with contextlib.suppress(OSError):  # it holds something of the job's
                (work / name).rmdir()
        self._save(replace(contents, links={}, copies={}, folders=[]))

    def untouched_copies(self) -> list[Path]:
        """The code files that `fill` could make again."""
        if self._contents is None or self._contents.snapshot != self._name:
            return []
        return [
            self.project / path for path in self._snapshot.files if self._is_untouched(path, self._snapshot)
        ]

    def redirect(self, command: Command) -> Command:
        """Point absolute paths of the project's files at their copies."""
        is_shell = isinstance(command, str)
        rest = r"([^\s'\";&|<>)]+)" if is_shell else "(.+)"
        pattern = re.compile(rf"(?<![^\s='\"]){re.escape(str(self.root))}/{rest}")

        def copy_of(match: re.Match[str]) -> str:
            if match[1] not in self._snapshot.files:
                return match[0]
            folder = str(self.project)
            return f"{quote_after(match.string[: match.start()], folder) if is_shell else folder}/{match[1]}"

        if isinstance(command, str):
            return pattern.sub(copy_of, command)
        return [pattern.sub(copy_of, word) for word in command]

    def _is_untouched(self, path: str, snapshot: Snapshot) -> bool:
        copy = self.project / path
        return copy.is_file() and not copy.is_symlink() and file_digest(copy) == snapshot.files[path].sha256

    def _remove_outdated(self, old: Snapshot) -> None:
        for path, entry in old.files.items():
            if self._snapshot.files.get(path) != entry and self._is_untouched(path, old):
                (self.project / path).unlink()
        for path, target in old.links.items():
            if (link := self.project / path).is_symlink() and os.readlink(link) == target:
                link.unlink()
        # Python trusts compiled files whose source has the same size and second of modification.
        for compiled in [path for path in walk_files(self.project) if path.parent.name == "__pycache__"]:
            compiled.unlink()

    def _save(self, contents: _Contents) -> None:
        if contents != self._contents:
            records.write(self._state_path, contents)
            self._contents = contents

"""A run's working folder: a copy of the snapshot, what is attached to it, and all that the job writes.

An edit to the run's copy of its code is set aside in `edited/` when the run resumes.
"""

import contextlib
import functools
import os
import re
import shutil
import stat
import time
from pathlib import Path

from msgspec.structs import replace

from runyard.base.files import file_digest, file_stamp, replacing, walk_files
from runyard.base.places import cache_dir
from runyard.base.reflinks import clone, clone_or_copy
from runyard.launch.project.mentions import mentioned_paths
from runyard.launch.project.originals import Attachments, too_much_to_copy
from runyard.launch.project.survey import Surroundings
from runyard.spec.job import Command, Job
from runyard.spec.shell_quoting import quote_after
from runyard.store.records import Code
from runyard.store.run import Attempt, Run
from runyard.store.run_files import Isolation, WorkContents, WorkFolder, is_as_recorded
from runyard.store.snapshots import Snapshot, Snapshots, is_source

_COPIED_BYTES = 256 << 20  # where nothing else keeps the originals safe


def shared_paths(job: Job) -> list[str]:
    return [os.path.normpath(os.path.join(job.directory, os.path.expanduser(path))) for path in job.shared]


def set_aside(earlier: Attempt) -> None:
    """Move the run's files into the folder of the attempt that wrote them. Safe to repeat after a kill."""
    old, new = WorkFolder(earlier.run.path), WorkFolder(earlier.path)
    for name in ("state_path", "work", "tree", "output"):
        if os.path.lexists(getattr(old, name)) and not os.path.lexists(getattr(new, name)):
            getattr(old, name).rename(getattr(new, name))


class Workspace:
    def __init__(self, run: Run, code: Code) -> None:
        assert code.snapshot is not None
        self._run = run
        self._name = code.snapshot
        self._store = Snapshots(run.path.parent)
        self.snapshot = self._store.read(code.snapshot)
        self._folder = WorkFolder(run.path)
        self._real_run = run.path.resolve()
        self._copied_bytes = 0
        self.root = Path(code.root)
        self.runs = run.path.parent.resolve()

    @classmethod
    def of(cls, run: Run, code: Code | None) -> "Workspace | None":
        """None for a built-in recipe, and for a job that runs in place."""
        return cls(run, code) if code is not None and code.snapshot is not None else None

    @functools.cached_property
    def _contents(self) -> WorkContents | None:
        return self._folder.contents()

    @functools.cached_property
    def project(self) -> Path:
        assert self._contents is not None
        return self._folder.project(self._contents)

    @property
    def isolation(self) -> Isolation | None:
        return self._contents.isolation if self._contents else None

    @property
    def attached(self) -> WorkContents:
        """As node 0 has recorded it."""
        assert self._contents is not None
        return self._contents

    def original_of(self, path: str) -> str:
        """A path that the job knows a file by, as its user knows it. No file system is asked."""
        for copy, original in ((self.project, self.root), (self._folder.tree, Path("/"))):
            copy = self._real_run / copy.relative_to(self._run.path)
            if Path(path).is_relative_to(copy):
                return str(original / Path(path).relative_to(copy))
        return path

    def mirror_of(self, path: str | Path) -> Path:
        return Path(os.path.normpath(self.project / os.path.relpath(path, self.root)))

    def fill(self, shared: list[str]) -> None:
        """Put the snapshot's files in place. Whatever the job wrote is kept."""
        if self._contents is None:
            self._create()
        elif self._contents.snapshot != self._name:
            self._remove_outdated(self._store.read(self._contents.snapshot))
        assert self._contents is not None
        filled, top = self._contents.filled, self._folder.top
        absent = {*(top / name for name in self._contents.deleted), *map(self.mirror_of, shared)}

        def is_due(path: Path) -> bool:
            is_absent = absent and (path in absent or not absent.isdisjoint(path.parents))
            # Where the job has put something else in a folder's place, that stays.
            return (
                not (is_absent or os.path.lexists(path) or path.parent.is_symlink()) and path.parent.is_dir()
            )

        self.project.parent.mkdir(parents=True, exist_ok=True)
        for folder in ["", *sorted(self.snapshot.folders)]:
            if is_due(self.project / folder):
                self._store.make_folder(self.snapshot, folder, self.project / folder)
        for path, entry in self.snapshot.files.items():
            if is_due(target := self.project / path):
                self._store.copy_out(entry, target, self.root / path)
                if filled is not None:
                    os.utime(target, (filled, filled))
        for path, destination in self.snapshot.links.items():
            if is_due(self.project / path):
                (self.project / path).symlink_to(destination)

    def restore_edited(self, keep_in: Path) -> list[str]:
        """Move away the recorded files that someone other than the job changed, for `fill` to make again."""
        if (contents := self._contents) is None:
            return []
        edited = []
        for path, entry in self._store.read(contents.snapshot).files.items():
            copy = self.project / path
            if copy.is_symlink() or not copy.is_file():
                continue
            # After a kill nothing says who changed a file. Code is restored, and the rest left to the job.
            if contents.changed is None and not is_source(path):
                continue
            if file_digest(copy) not in (entry.sha256, (contents.changed or {}).get(path)):
                (keep_in / path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                copy.rename(keep_in / path)
                edited.append(path)
        return edited

    def make_room_for(self, given: dict[Path, Path]) -> None:
        """What a need wrote is newer than a recorded data file of the same name."""
        root = self.root.resolve()
        for path in self.snapshot.files if given else ():
            if root / path in given and not is_source(path) and self._is_untouched(path, self.snapshot):
                (self.project / path).unlink()

    def surroundings(
        self,
        directory: str,
        named: list[str],
        absolute: list[str],
        shared: list[str],
        given: dict[Path, Path],
    ) -> Surroundings:
        assert self._contents is not None
        root, top = self.root.resolve(), self._folder.top
        depth = min(len(self.project.relative_to(top).parts), len(root.parents))

        def real(path: str | Path, start: Path = self.root) -> Path:
            return Path(os.path.normpath(root / os.path.relpath(path, start)))

        return Surroundings(
            root=root,
            snapshot=self.snapshot,
            top=[root, *root.parents][depth],
            mirror_of=lambda path: Path(os.path.normpath(self.project / os.path.relpath(path, root))),
            named=list(map(real, named)),
            mentioned=mentioned_paths(self.snapshot, self.project, root, real(directory)),
            absolute=list(map(Path, absolute)),
            shared=list(map(real, shared)),
            deleted={real(top / name, self.project) for name in self._contents.deleted},
            runyards=[self.runs, cache_dir().resolve()],
            given=given,
        )

    def attach_excluded(
        self, attachments: Attachments, isolation: Isolation, revealed: dict[str, bytes]
    ) -> None:
        """They are recorded first, so that they can be detached after a kill at any moment."""
        assert self._contents is not None
        for name, destination in self.snapshot.links.items():
            link = self.project / name
            if link in attachments.links and link.is_symlink() and os.readlink(link) == destination:
                link.unlink()
        folders: dict[Path, Path] = {}

        def is_free(path: Path) -> bool:
            has_room = path.parent in folders or (path.parent.is_dir() and not path.parent.is_symlink())
            return has_room and not os.path.lexists(path)

        for path, original in attachments.folders.items():
            if is_free(path):
                folders[path] = original
        links = {path: target for path, target in attachments.links.items() if is_free(path)}
        copies = {path: original for path, original in attachments.copies.items() if is_free(path)}
        stamps = {path: file_stamp(original) for path, original in copies.items()}
        texts = {path: text for path, text in attachments.texts.items() if is_free(path)}
        stamps |= {path: (len(text), 0) for path, text in texts.items()}
        for name, content in revealed.items():
            if self._is_untouched(name, self.snapshot):
                (copy := self.project / name).chmod(0o700 if self.snapshot.files[name].executable else 0o600)
                copy.write_bytes(content)
                stamps[copy] = file_stamp(copy)
        inside = functools.partial(os.path.relpath, start=self._folder.top)
        self._save(
            replace(
                self._contents,
                isolation=isolation,
                changed=None,
                links={inside(path): target for path, target in links.items()},
                read_only={target: str(original) for target, original in attachments.read_only.items()},
                copies={inside(path): stamp for path, stamp in stamps.items()},
                folders=list(map(inside, folders)),
                guarded=list(map(str, attachments.guarded)),
                ends=list(map(str, attachments.ends)),
                followed=list(map(str, attachments.followed)),
            )
        )
        for path, original in folders.items():
            _make_like(path, original)
        for path, target in links.items():
            path.symlink_to(target)
        for path, text in texts.items():
            path.write_bytes(text)
            os.utime(path, (0, 0))
        for path, original in copies.items():
            self.copy_in(original, path, part_of=original)

    def copy_in(self, original: Path, copy: Path, *, part_of: Path) -> None:
        """A reflink is free. All other copies of an attempt share one limit."""
        if not clone(original, copy):
            self._copied_bytes += file_stamp(original)[0]
            if self._copied_bytes > _COPIED_BYTES:
                raise too_much_to_copy(part_of, self.root.resolve())
            shutil.copy2(original, copy)

    def detach_excluded(self) -> None:
        """Remove what was attached and is still as it was."""
        if (contents := self._contents) is None:
            return
        top, deleted = self._folder.top, set(contents.deleted)
        if contents.isolation == "overlay" and contents.changed is None:
            # The kernel marks a deletion with a device file, which `cp` and `tar` would stumble on.
            for path in walk_files(top):
                if stat.S_ISCHR(path.lstat().st_mode):
                    deleted.add(str(path.relative_to(top)))
            if deleted != set(contents.deleted):
                self._save(contents := replace(contents, deleted=sorted(deleted)))
            for name in deleted:
                if (top / name).is_char_device() and not (top / name).is_symlink():
                    (top / name).unlink()
        for name, target in contents.links.items():
            if (top / name).is_symlink() and os.readlink(top / name) == target:
                (top / name).unlink()
        for path in walk_files(top) if contents.read_only else ():
            # The job has renamed a file that was attached, which makes it the run's.
            original = contents.read_only.get(os.readlink(path)) if path.is_symlink() else None
            if original is not None and os.path.isfile(original):
                with replacing(path) as draft:
                    clone_or_copy(original, draft)
        for name, stamp in contents.copies.items():
            if not (top / name).is_symlink() and file_stamp(top / name) == stamp:
                (top / name).unlink(missing_ok=True)
        for name in reversed(contents.folders):
            with contextlib.suppress(OSError):  # it holds something of the job's
                (top / name).rmdir()
        self._save(
            replace(contents, links={}, read_only={}, copies={}, folders=[], guarded=[], ends=[], followed=[])
        )

    def note_changes(self) -> None:
        """After the job: note what it did to the recorded files, so that no later edit passes for its own."""
        if (contents := self._contents) is None or contents.changed is not None:
            return
        top, files = self._folder.top, self.snapshot.files
        expected = [top / name for name in (*contents.links, *contents.copies)]
        expected += [self.project / path for path in files]
        gone = {str(path.relative_to(top)) for path in expected if not os.path.lexists(path)}
        self.detach_excluded()
        assert self._contents is not None
        changed = {
            path: file_digest(copy)
            for path in files
            if (copy := self.project / path).is_file() and int(copy.stat().st_mtime) != contents.filled
        }
        self._save(replace(self._contents, changed=changed, deleted=sorted({*self._contents.deleted, *gone})))

    def untouched_copies(self) -> list[Path]:
        """The code files that `fill` could make again."""
        if self._contents is None or self._contents.snapshot != self._name:
            return []
        untouched = [path for path in self.snapshot.files if self._is_untouched(path, self.snapshot)]
        for path in untouched:  # the run's copy may be the last whole one, and then mends the snapshot
            self._store.content(self.snapshot.files[path], self.project / path)
        return [self.project / path for path in untouched]

    def redirect(self, command: Command) -> Command:
        """Point absolute paths of the project's files at their copies."""
        is_shell = isinstance(command, str)
        rest = r"([^\s'\";&|<>)]+)" if is_shell else "(.+)"
        pattern = re.compile(rf"(?<![^\s='\"]){re.escape(str(self.root))}/{rest}")

        def copy_of(match: re.Match[str]) -> str:
            if match[1] not in self.snapshot.files:
                return match[0]
            folder = str(self.project)
            return f"{quote_after(match.string[: match.start()], folder) if is_shell else folder}/{match[1]}"

        if isinstance(command, str):
            return pattern.sub(copy_of, command)
        return [pattern.sub(copy_of, word) for word in command]

    def _create(self) -> None:
        folder, root = self._folder, self.root.resolve()
        if not os.path.lexists(folder.work):
            for original in reversed(root.parents):
                _make_like(folder.tree / original.relative_to("/"), original)
            folder.tree.mkdir(exist_ok=True)
            folder.work.symlink_to(folder.tree.name / root.parent.relative_to("/"))
        # A second ago, so that no write of the job's can have the same time.
        self._save(
            WorkContents(snapshot=self._name, project=root.name or "project", filled=int(time.time()) - 1)
        )

    def _is_untouched(self, path: str, snapshot: Snapshot) -> bool:
        assert self._contents is not None
        return is_as_recorded(self.project / path, snapshot.files[path].sha256, self._contents.filled)

    def _remove_outdated(self, old: Snapshot) -> None:
        assert self._contents is not None
        for path, entry in old.files.items():
            if self.snapshot.files.get(path) != entry and self._is_untouched(path, old):
                (self.project / path).unlink()
        for path, target in old.links.items():
            if (link := self.project / path).is_symlink() and os.readlink(link) == target:
                link.unlink()
        # Python trusts compiled files whose source has the same size and second of modification.
        for compiled in [path for path in walk_files(self.project) if path.parent.name == "__pycache__"]:
            compiled.unlink()
        self._save(replace(self._contents, snapshot=self._name))

    def _save(self, contents: WorkContents) -> None:
        if contents != self._contents:
            self._folder.save(contents)
            self._contents = contents


def _make_like(folder: Path, original: Path) -> None:
    """No more open than the original, but for the job's right to write there."""
    try:
        mode = original.stat().st_mode
    except OSError:
        mode = 0
    folder.mkdir(mode=mode & 0o055 | 0o700, exist_ok=True)

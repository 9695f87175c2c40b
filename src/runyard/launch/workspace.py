"""A run's private working folder: a copy of the snapshot, with the project's data lent to it."""

import contextlib
import functools
import itertools
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from runyard.base.files import file_digest, file_stamp, walk_files
from runyard.spec.job import Command
from runyard.spec.secret_files import is_secret_file, learn_from_secret_files, redact, written_in
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.records import Code, Record
from runyard.store.run import Run
from runyard.store.snapshots import Snapshot, Snapshots

# A job that opens a linked file for writing would change the original, so what it might overwrite is copied.
COPY_BUDGET = 32 << 20
WEIGHTS_COPY_BUDGET = 1 << 30
MAX_MIRRORED_FILES = 500  # a folder with more is linked whole
MAX_NEIGHBOURS = 300

_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".keras")


class _Contents(Record, kw_only=True):
    snapshot: str
    project: str  # the copy of the project's root, relative to the working folder
    lent: dict[str, tuple[int, int]] = {}  # size and modification time, by path in the working folder
    lent_folders: list[str] = []


class Workspace:
    def __init__(self, run: Run, code: Code) -> None:
        assert code.snapshot is not None
        self._run = run
        self._name = code.snapshot
        self._store = Snapshots(run.path.parent)
        self._snapshot = self._store.read(code.snapshot)
        self._state_path = run.path / "work.json"
        self.root = Path(code.root)

    @functools.cached_property
    def _contents(self) -> _Contents | None:
        return records.read(self._state_path, _Contents)

    @property
    def project(self) -> Path:
        assert self._contents is not None
        return self._run.work_dir / self._contents.project

    def mirror_of(self, path: str | Path) -> Path:
        return Path(os.path.normpath(self.project / os.path.relpath(path, self.root)))

    def fill(self, named: Iterable[str] = ()) -> None:
        """Put the snapshot's files in place. What the job wrote is kept, unless its code has changed."""
        if self._contents is None:
            climbs = [os.path.relpath(path, self.root).split(os.sep).count("..") for path in named]
            project = Path(*self.root.parts[1:][-max([1, *climbs]) :] or ["project"])
            self._contents = _Contents(snapshot=self._name, project=str(project))
        elif self._contents.snapshot != self._name:
            self._remove_outdated(self._store.read(self._contents.snapshot))
        for folder in ["", *self._snapshot.folders]:
            (self.project / folder).mkdir(parents=True, exist_ok=True)
        for path, entry in self._snapshot.files.items():
            if not os.path.lexists(target := self.project / path):
                draft = target.with_name(f".runyard-{os.getpid()}")
                shutil.copyfile(self._store.content_path(entry.sha256), draft)
                draft.chmod(0o755 if entry.executable else 0o644)
                draft.rename(target)
        for path, destination in self._snapshot.links.items():
            with contextlib.suppress(FileExistsError):
                (self.project / path).symlink_to(destination)
        self._save(self._contents.lent, self._contents.lent_folders)

    def learn_secrets(self, secrets: Secrets) -> None:
        """Those in the project's files, which the job may print, and which its redacted files need."""
        learn_from_secret_files(self.root, self._snapshot.linked + self._snapshot.data, secrets)
        for path in self._snapshot.redacted:
            for name, value in _secrets_in(self.root / path).values.items():
                secrets.add(name, value)

    def lend_data(self, named: list[str], secrets: Secrets) -> None:
        """Make visible what the snapshot leaves out, the project's neighbours, and the `named` paths."""
        self.take_back()
        self.fill()  # puts back the redacted files that an attempt cut short had revealed
        loan = _Loan(self, secrets)
        for path in self._snapshot.redacted:
            loan.reveal(self.root / path, self._store.content_path(self._snapshot.files[path].sha256))
        for path in self._snapshot.linked:
            loan.link(self.root / path)
        for path in self._snapshot.data:
            loan.mirror(self.root / path)
        for source in map(Path, named):
            if source.is_relative_to(self.root) and not os.path.lexists(self.mirror_of(source)):
                loan.mirror(source)
        assert self._contents is not None
        for folder in self.root.parents[: len(Path(self._contents.project).parts)]:
            for neighbour in _neighbours(folder, named):
                if neighbour != self._run.path.parent:
                    loan.link(neighbour)
        loan.place_files()
        self._save(
            {self._inside(path): file_stamp(path) for path in loan.placed},
            [self._inside(path) for path in loan.folders],
        )

    def take_back(self) -> list[Path]:
        """Remove the links and untouched copies. Returns the originals that changed behind their links."""
        if self._contents is None or not (self._contents.lent or self._contents.lent_folders):
            return []
        changed = []
        for name, stamp in self._contents.lent.items():
            path = self._run.work_dir / name
            with contextlib.suppress(OSError):
                if path.is_symlink():
                    if path.is_file() and file_stamp(path) != stamp and path.is_relative_to(self.project):
                        changed.append(path.readlink())
                    path.unlink()
                elif file_stamp(path) == stamp:
                    path.unlink()
        for name in reversed(self._contents.lent_folders):
            with contextlib.suppress(OSError):  # it holds something of the job's
                (self._run.work_dir / name).rmdir()
        self._save({}, [])
        return changed

    def untouched_copies(self) -> list[Path]:
        """The code files that `fill` could make again."""
        if self._contents is None or self._contents.snapshot != self._name:
            return []
        copies = {self.project / path: entry.sha256 for path, entry in self._snapshot.files.items()}
        return [path for path, sha256 in copies.items() if path.is_file() and file_digest(path) == sha256]

    def redirect(self, command: Command) -> Command:
        """Point absolute paths of the project's files at their copies."""
        if isinstance(command, str) and re.search(r"[^\w./+-]", str(self.project)):
            return command  # it would need quoting that depends on its place

        def copy_of(match: re.Match[str]) -> str:
            return str(self.project / match[1]) if match[1] in self._snapshot.files else match[0]

        rest = r"([^\s'\";&|<>)]+)" if isinstance(command, str) else "(.+)"
        pattern = re.compile(rf"(?<![^\s='\"]){re.escape(str(self.root))}/{rest}")
        return (
            pattern.sub(copy_of, command)
            if isinstance(command, str)
            else [pattern.sub(copy_of, word) for word in command]
        )

    def _remove_outdated(self, old: Snapshot) -> None:
        stale = [path for path, entry in old.files.items() if self._snapshot.files.get(path) != entry]
        stale += [path for path in self._snapshot.files if path not in old.files]
        for path in [*stale, *old.links]:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                (self.project / path).unlink()
        # Python trusts compiled files whose source has the same size and second of modification.
        for compiled in [path for path in walk_files(self.project) if path.parent.name == "__pycache__"]:
            compiled.unlink()

    def _inside(self, path: Path) -> str:
        return os.path.relpath(path, self._run.work_dir)

    def _save(self, lent: dict[str, tuple[int, int]], folders: list[str]) -> None:
        assert self._contents is not None
        contents = _Contents(
            snapshot=self._name, project=self._contents.project, lent=lent, lent_folders=folders
        )
        if contents != self._contents or not self._state_path.exists():
            records.write(self._state_path, contents)
        self._contents = contents


class _Loan:
    def __init__(self, workspace: Workspace, secrets: Secrets) -> None:
        self.placed: list[Path] = []
        self.folders: list[Path] = []
        self._files: list[Path] = []
        self._mirror_of = workspace.mirror_of
        self._secrets = secrets

    def link(self, source: Path) -> None:
        if self._make_room(source):
            self._mirror_of(source).symlink_to(source)
            self.placed.append(self._mirror_of(source))

    def reveal(self, original: Path, stored: Path) -> None:
        """A copy of the stored file with the secrets of today's, unless the job has rewritten its own."""
        copy, content = self._mirror_of(original), stored.read_bytes()
        if copy.read_bytes() == content:
            text = self._secrets.reveal(_secrets_in(original).reveal(os.fsdecode(content)))
            copy.chmod(0o700 if os.access(copy, os.X_OK) else 0o600)
            copy.write_bytes(os.fsencode(text))
            self.placed.append(copy)

    def mirror(self, source: Path) -> None:
        """A small folder becomes a real one, so that what the job adds to it is the run's own."""
        if source.is_symlink() or not (source.is_file() or source.is_dir()) or not os.access(source, os.R_OK):
            self.link(source)
        elif source.is_file():
            self._files.append(source)
        elif len(list(itertools.islice(_entries(source), MAX_MIRRORED_FILES + 1))) > MAX_MIRRORED_FILES:
            self.link(source)
        else:
            self._make_folder(self._mirror_of(source))
            for entry in sorted(source.iterdir()):
                if not os.path.exists(entry / "runyard-home.json"):
                    self.mirror(entry)

    def place_files(self) -> None:
        budgets = {False: COPY_BUDGET, True: WEIGHTS_COPY_BUDGET}
        for size, source in sorted((file_stamp(path)[0], path) for path in self._files):
            is_weights = source.suffix in _WEIGHTS
            if size > budgets[is_weights] or (not is_weights and self._holds_secret(source, size)):
                self.link(source)
            elif self._make_room(source):
                budgets[is_weights] -= size
                self.placed.append(Path(shutil.copy2(source, self._mirror_of(source))))

    def _holds_secret(self, source: Path, size: int) -> bool:
        text = source.read_bytes().decode(errors="replace") if size < 1 << 20 and source.exists() else ""
        return is_secret_file(str(source)) or redact(text, self._secrets) != text

    def _make_room(self, source: Path) -> bool:
        if os.path.lexists(self._mirror_of(source)) or not os.path.exists(source):
            return False
        self._make_folder(self._mirror_of(source).parent)
        return True

    def _make_folder(self, folder: Path) -> None:
        if not os.path.lexists(folder):
            self._make_folder(folder.parent)
            folder.mkdir()
            self.folders.append(folder)


def _secrets_in(path: Path) -> Secrets:
    return written_in(os.fsdecode(path.read_bytes())) if os.path.isfile(path) else Secrets()


def _entries(folder: Path) -> Iterable[str]:
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            yield entry.name
            if entry.is_dir(follow_symlinks=False):
                yield from _entries(Path(entry.path))


def _neighbours(folder: Path, named: list[str]) -> list[Path]:
    """What a folder above the project holds; of a crowded one, only `data` and what the job names."""
    try:
        names = [entry.name for entry in itertools.islice(os.scandir(folder), MAX_NEIGHBOURS + 1)]
    except OSError:
        names = []
    if not 0 < len(names) <= MAX_NEIGHBOURS:
        inside = [Path(path).relative_to(folder).parts for path in named if Path(path).is_relative_to(folder)]
        names = ["data", "datasets", *(parts[0] for parts in inside if parts)]
    return [folder / name for name in names if name.isprintable()]

"""Immutable copies of a project. Each file's content is stored once, however many snapshots hold it."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import replacing, temporary_name
from runyard.base.readers import Readers, covers, create_for, narrowest, own_readers, restrict
from runyard.store import records
from runyard.store.records import FORMAT, DamagedRecord, Record

_SOURCE = re.compile(
    r".*\.(?:pyi?|pyx|sh|bash|R|jl|lua|js|ts|c|cc|cpp|cu|cuh|h|hpp|rs|go|toml|ya?ml|jsonnet)"
)
# Jobs write JSON too, such as a checkpoint's config.json, so that counts only at the top or among configs.
_SETTINGS = re.compile(
    r".*\.(?:gin|ini|cfg|conf)"
    r"|(?:.*/)?(?:conf|configs?|cfgs?)/.*\.json"
    r"|(?:[^/]*(?:config|cfg|settings|hparams)[^/]*|conf|params)\.json"
)
_LOG = re.compile(r".*\.(?:log|out|err)")


def is_source(path: str) -> bool:
    return _SOURCE.fullmatch(path) is not None


def is_settings(path: str) -> bool:
    """Of the files that are not source code."""
    return _SETTINGS.fullmatch(path) is not None


def is_script(job_file: str) -> bool:
    """Whether a job file may itself be run, so that it is code and not only settings."""
    return Path(job_file).suffix not in (".yaml", ".yml", ".json", ".jsonnet")


def is_log(path: str) -> bool:
    """A log in the project is not code, unless it can be executed, as `a.out` can."""
    return _LOG.fullmatch(path) is not None


class SnapshotFile(Record, kw_only=True, omit_defaults=True):
    sha256: str
    executable: bool = False
    readers: Readers = "all"


class Snapshot(Record, kw_only=True):
    """Paths are relative to the project."""

    format: int = FORMAT
    files: dict[str, SnapshotFile]
    links: dict[str, str] = {}
    folders: list[str] = []
    data: list[str] = []  # ignored or large: a job finds these in the project itself
    linked: list[str] = []  # likewise, but never copied: tooling, and files such as .env
    secret: list[str] = []  # those of `files` that hold a secret, and so are for their owner alone
    redacted: list[str] = []  # those with markers in place of secrets: the job file, or any in 0.1.0
    closed: dict[str, Readers] = {}  # the folders that not everyone may read; "" is the project
    owner: int | None = None  # if any is closed, so that two users' private manifests get two names


@dataclass(frozen=True)
class Snapshots:
    home: Path

    @property
    def path(self) -> Path:
        return self.home / "snapshots"

    def manifest_path(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def content_path(self, sha256: str) -> Path:
        """The copy that this user can read."""
        return next(self._copies(sha256), self._usual_path(sha256))

    def read(self, name: str) -> Snapshot:
        path = self.manifest_path(name)
        snapshot = records.require(path, Snapshot)
        if _manifest_name(path.read_bytes()) != name:
            raise DamagedRecord(f"{path} is damaged: it is not the list of files that was recorded.")
        return snapshot

    def content(self, entry: SnapshotFile, original: Path) -> bytes:
        """The recorded bytes. Damage is repaired from the project's file, if that still has them."""
        for copy in self._copies(entry.sha256):
            if (content := _read_if(copy, entry.sha256)) is not None:
                return content
        if (content := _read_if(original, entry.sha256)) is not None:
            with contextlib.suppress(OSError):  # the home may be someone else's
                self.add_content(content, entry.readers)
            return content
        usual = self._usual_path(entry.sha256)
        if os.path.exists(usual) and not os.access(usual, os.R_OK):
            raise UserError(f"the recorded {original} is private to its owner. Use --code current.")
        raise UserError(
            f"the recorded copy of {original} is damaged or missing ({usual}), and the file has changed "
            "since. Put the file back as it was, or use --code current."
        )

    def check(self, name: str, root: Path) -> None:
        """Repair a snapshot of the project at `root`, or refuse."""
        for path, entry in self.read(name).files.items():
            self.content(entry, root / path)

    def copy_out(self, entry: SnapshotFile, target: Path, original: Path) -> None:
        """Write a checked copy of a recorded file, for no more readers than its original had."""
        content, draft = self.content(entry, original), temporary_name(target)
        create_for(draft, entry.readers, 0o755 if entry.executable else 0o644)
        draft.write_bytes(content)
        draft.rename(target)

    def make_folder(self, snapshot: Snapshot, folder: str, target: Path) -> None:
        """Make the copy of a recorded folder ("" for the project), no more open than its original."""
        target.mkdir(parents=True, exist_ok=True)
        restrict(target, snapshot.closed.get(folder, "all"))

    def add_content(self, content: bytes, readers: Readers = "all") -> str:
        """Content that two originals share may be read by whoever can read one of them."""
        sha256 = hashlib.sha256(content).hexdigest()
        if not _store(self._usual_path(sha256), content, readers):
            holder = f"user-{os.getuid()}" if readers == "owner" else f"user-{os.getuid()}-for-{readers}"
            _store(self.path / "files" / holder / sha256, content, readers)
        return sha256

    def add(self, snapshot: Snapshot) -> str:
        return self.add_manifest(records.encode(snapshot), narrowest(snapshot.closed.values()))

    def add_manifest(self, content: bytes, readers: Readers = "all") -> str:
        name = _manifest_name(content)
        _store(self.manifest_path(name), content, readers)
        return name

    def _usual_path(self, sha256: str) -> Path:
        return self.path / "files" / sha256[:2] / sha256

    def _copies(self, sha256: str) -> Iterator[Path]:
        """Where the usual one is another user's and private, each further user has stored their own."""
        if os.access(usual := self._usual_path(sha256), os.R_OK):
            yield usual
        others = (folder / sha256 for folder in self.path.glob("files/user-*"))
        yield from (path for path in others if os.access(path, os.R_OK))


def _manifest_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _read_if(path: Path, sha256: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if path.is_file() and hashlib.sha256(content := path.read_bytes()).hexdigest() == sha256:
            return content
    return None


def _store(path: Path, content: bytes, readers: Readers) -> bool:
    """Write the file, or repair it, or open it to `readers`. False if that would take it from others."""
    exists = path.exists()
    if exists:
        present = own_readers(path)
        if not os.access(path, os.R_OK):
            if readers != "all":
                return False
        elif covers(present, readers):
            if path.read_bytes() == content:
                with contextlib.suppress(PermissionError):  # another user of a shared home stored it
                    os.utime(path)  # marks it as in use, for a clean-up that runs at the same time
                return True
            readers = present
        elif not covers(readers, present):
            return False
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path, readers) as draft:
            draft.write_bytes(content)
            draft.chmod(draft.stat().st_mode & 0o444)
    except PermissionError:
        if not exists:
            raise
        return False
    return True

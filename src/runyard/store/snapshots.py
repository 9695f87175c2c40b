"""Immutable copies of a project. Each file's content is stored once, however many snapshots hold it."""

import contextlib
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import replacing, temporary_name
from runyard.store import records
from runyard.store.records import FORMAT, Record

_SOURCE = re.compile(
    r".*\.(?:pyi?|pyx|sh|bash|R|jl|lua|js|ts|c|cc|cpp|cu|cuh|h|hpp|rs|go|toml|ya?ml|jsonnet)"
)
_LOG = re.compile(r".*\.(?:log|out|err)")


def is_source(path: str) -> bool:
    return _SOURCE.fullmatch(path) is not None


def is_log(path: str) -> bool:
    """A log in the project is neither code nor data, unless the command names it."""
    return _LOG.fullmatch(path) is not None


class SnapshotFile(Record, kw_only=True, omit_defaults=True):
    sha256: str
    executable: bool = False


class Snapshot(Record, kw_only=True):
    """Paths are relative to the project."""

    format: int = FORMAT
    files: dict[str, SnapshotFile]
    links: dict[str, str] = {}
    folders: list[str] = []
    data: list[str] = []  # ignored or large: a job finds these in the project itself
    linked: list[str] = []  # likewise, but never copied: tooling, and files such as .env
    redacted: list[str] = []  # those of `files` that have markers in place of secrets
    variables: list[str] = []  # the environment variables that its source code reads by name


@dataclass(frozen=True)
class Snapshots:
    home: Path

    @property
    def path(self) -> Path:
        return self.home / "snapshots"

    def manifest_path(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def content_path(self, sha256: str) -> Path:
        return self.path / "files" / sha256[:2] / sha256

    def read(self, name: str) -> Snapshot:
        return records.require(self.manifest_path(name), Snapshot)

    def content(self, entry: SnapshotFile, original: Path) -> bytes:
        """The recorded bytes. Damage is repaired from the project's file, if that still has them."""
        stored = self.content_path(entry.sha256)
        for source in (stored, original):
            with contextlib.suppress(OSError):
                content = source.read_bytes()
                if hashlib.sha256(content).hexdigest() == entry.sha256:
                    return content
        raise UserError(f"the recorded copy of {original} is damaged, and the file has changed since.")

    def copy_out(self, entry: SnapshotFile, target: Path, original: Path) -> None:
        """Write a checked copy of a recorded file, for no more readers than its original had."""
        draft = temporary_name(target)
        draft.write_bytes(self.content(entry, original))
        draft.chmod(0o755 if entry.executable else 0o644)
        draft.rename(target)

    def make_folder(self, snapshot: Snapshot, folder: str, target: Path) -> None:
        """Make the copy of a recorded folder ("" for the project), no more open than its original."""
        target.mkdir(parents=True, exist_ok=True)

    def add_content(self, content: bytes) -> str:
        sha256 = hashlib.sha256(content).hexdigest()
        _store(self.content_path(sha256), content)
        return sha256

    def add(self, snapshot: Snapshot) -> str:
        return self.add_manifest(records.encode(snapshot))

    def add_manifest(self, content: bytes) -> str:
        name = hashlib.sha256(content).hexdigest()[:20]
        _store(self.manifest_path(name), content)
        return name


def _store(path: Path, content: bytes) -> None:
    try:
        os.utime(path)  # marks it as in use, for a clean-up that runs at the same time
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(content)
            draft.chmod(0o444)
    except PermissionError:  # another user of a shared home stored it
        pass

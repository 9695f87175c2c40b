"""Immutable copies of a project. Each file's content is stored once, however many snapshots hold it."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from runyard.base.files import replacing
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

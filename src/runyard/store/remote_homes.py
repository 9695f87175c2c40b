"""What a home knows of its counterparts on other machines, which hold the runs that it sent over ssh."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from runyard.base.files import claim_file
from runyard.spec.target import Target
from runyard.store import records
from runyard.store.records import Record, Status
from runyard.store.run import Attempt, Run

REPORT = "remote.json"
_FOLDER = "remotes"


class RemoteRecord(Record, kw_only=True):
    """`remote.json` in the remote home's folder."""

    id: str  # names its folder there, so that two homes never share numbers
    target: Target  # the last that was submitted to
    base: str = ""  # that folder, once it has been made


class Contact(Record, kw_only=True):
    """`contact.json`. Times are this machine's."""

    answered: float = 0.0
    tried: float = 0.0
    pause: float = 0.0  # before the next try
    took: float = 0.0  # to reach the agent, which a slow `setup` lengthens
    silence: str = ""  # why it has not answered since


class Report(Record, kw_only=True):
    """`remote.json` in an attempt's folder: where the attempt is, and its last known state."""

    remote: str
    id: str
    status: Status
    reason: str = ""
    remark: str = ""  # the reason in a few words
    started: float | None = None  # by this machine's clock


@dataclass(frozen=True)
class RemoteHome:
    home: Path
    name: str

    @classmethod
    def of(cls, home: Path, target: Target) -> "RemoteHome":
        """Targets with the same machine and folder share one."""
        place = f"{target.ssh.destination}\n{target.ssh.folder}"
        return cls(home, hashlib.sha256(place.encode()).hexdigest()[:12])

    @classmethod
    def holding(cls, attempt: Attempt) -> "RemoteHome | None":
        """None for an attempt that ran here, and for one that was imported from another home."""
        if (report := report_of(attempt)) is None:
            return None
        remote = cls(attempt.run.path.parent, report.remote)
        record = records.read_if_whole(remote.path / REPORT, RemoteRecord)
        is_ours = record is not None and report.id == remote.mark(attempt.run.id)
        return remote if is_ours else None

    @property
    def path(self) -> Path:
        return self.home / _FOLDER / self.name

    def record(self) -> RemoteRecord:
        return records.require(self.path / REPORT, RemoteRecord)

    def mark(self, number: int) -> str:
        return f"{self.record().id}/{number}"

    def create(self, target: Target) -> None:
        if not (self.path / REPORT).exists():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.path / "open").mkdir(exist_ok=True)
            first = RemoteRecord(id=os.urandom(6).hex(), target=target)
            claim_file(self.path / REPORT, records.encode(first))

    def remember(self, target: Target, base: str) -> None:
        before = self.record()
        if (now := RemoteRecord(id=before.id, target=target, base=base)) != before:
            records.write(self.path / REPORT, now)

    def contact(self) -> Contact:
        return records.read_if_whole(self.path / "contact.json", Contact) or Contact()

    def note_contact(self, contact: Contact) -> None:
        records.write(self.path / "contact.json", contact)

    def is_due(self) -> bool:
        """Whether a run may have news there, and the last look was long enough ago."""
        with os.scandir(self.path / "open") as entries:
            if next(entries, None) is None:
                return False
        contact = self.contact()
        return not 0 <= time.time() - contact.tried < contact.pause

    def open_names(self) -> list[str]:
        """The runs (`29`) and sweeps (`s3`) that may still change there."""
        return os.listdir(self.path / "open")

    def open(self, names: Iterable[int | str]) -> None:
        for name in names:
            (self.path / "open" / str(name)).touch()

    def note_copy(self, run: Run) -> None:
        (self.path / "copies").mkdir(exist_ok=True)
        (self.path / "copies" / str(run.id)).touch()

    def has_copy(self, run: Run) -> bool:
        return (self.path / "copies" / str(run.id)).exists()

    def claim_notice(self, name: str) -> bool:
        """True for the first to ask, of a notice that the other machine has left to this one."""
        (self.path / "notices").mkdir(exist_ok=True)
        claim = self.path / "notices" / hashlib.sha256(name.encode()).hexdigest()[:20]
        return not claim.exists() and claim_file(claim, b"")

    def is_open(self, run: Run) -> bool:
        return (self.path / "open" / str(run.id)).exists()

    def close(self, name: int | str, asked: float = float("inf")) -> None:
        """Unless it has been opened again since the other machine was `asked`."""
        with contextlib.suppress(FileNotFoundError):
            if (marker := self.path / "open" / str(name)).stat().st_mtime <= asked:
                marker.unlink()

    @contextlib.contextmanager
    def turn(self, what: str, *, wait: bool = True) -> Iterator[bool]:
        """Keeps this machine's other processes from the same work. False if one is at it, unless `wait`."""
        with (self.path / f"{what}.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                is_mine = False
            else:
                is_mine = True
            yield is_mine


def remote_homes(home: Path) -> list[RemoteHome]:
    try:
        names = sorted(os.listdir(home / _FOLDER))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [RemoteHome(home, name) for name in names if os.path.exists(home / _FOLDER / name / REPORT)]


def report_of(attempt: Attempt) -> Report | None:
    return records.read_if_whole(f"{attempt.folder}/{REPORT}", Report)

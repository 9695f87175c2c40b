"""Who is to start a queued run. If that process is gone, the run is lost, not queued."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from runyard.base.files import revalidate, temporary_name, write_atomic
from runyard.base.processes import ProcessId
from runyard.store import records
from runyard.store.run import Attempt

HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 120.0
_WAITING = "waiting.txt"
_leads: dict[tuple[int, float], float] = {}  # by device and period


@dataclass(frozen=True)
class Launcher:
    home: Path
    token: str

    @classmethod
    def register(cls, home: Path) -> "Launcher":
        launcher = cls(home, os.urandom(8).hex())
        launcher.path.parent.mkdir(exist_ok=True)
        launcher.pass_to(os.getpid())
        return launcher

    @property
    def path(self) -> Path:
        return self.home / "launchers" / f"{self.token}.json"

    def pass_to(self, pid: int) -> None:
        records.write(self.path, ProcessId.of(pid))

    def is_alive(self) -> bool:
        revalidate(self.path.parent)
        process = records.read_if_whole(self.path, ProcessId)
        if process is None:
            return False
        return process.find() is not None if process.is_local else is_fresh(self.path)

    def retire(self) -> None:
        self.path.unlink(missing_ok=True)


def unannounced_folder(home: Path) -> Path:
    """It names the runs whose notices may fall to a later command, should their launcher be gone."""
    return home / "launchers" / "unannounced"


def say_waiting(attempt: Attempt, reason: str) -> None:
    """Tell those who look at a queued run what it is waiting for."""
    with contextlib.suppress(OSError):
        write_atomic(attempt.path / _WAITING, reason.encode())


def waiting_reason(attempt: Attempt) -> str:
    try:
        return (attempt.path / _WAITING).read_text(encoding="utf-8")
    except FileNotFoundError:
        return ""


def beat(path: Path) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end a job that can still finish
        path.touch()


def is_fresh(*paths: Path) -> bool:
    """A file server stamps files by its own clock, so that is asked before one is called stale."""
    stamps = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
            stamps.append(os.fstat(file.fileno()).st_mtime)  # opening it passes NFS's cache by
    if not stamps:
        return False
    age = time.time() - max(stamps)
    return abs(age) < STALE_SECONDS or age + _clock_lead(paths[0].parent) < STALE_SECONDS


def _clock_lead(folder: Path) -> float:
    """How far the clock of the folder's file system is ahead of ours. 0 for one who cannot write there."""
    with contextlib.suppress(OSError):
        if (key := (folder.stat().st_dev, time.monotonic() // STALE_SECONDS)) not in _leads:
            probe = temporary_name(folder / "clock")
            probe.touch()
            _leads[key] = probe.stat().st_mtime - time.time()
            probe.unlink()
        return _leads[key]
    return 0.0

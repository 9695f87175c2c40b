"""Who is to start a queued run. If that process is gone, the run is lost, not queued."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from runyard.base.files import write_atomic
from runyard.base.processes import ProcessId
from runyard.store import records
from runyard.store.run import Attempt

HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 120.0  # allows for NFS's attribute cache and for clocks that differ a little
_WAITING = "waiting.txt"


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
        process = records.read_if_whole(self.path, ProcessId)
        if process is None:
            return False
        return process.find() is not None if process.is_local else is_fresh(self.path)

    def retire(self) -> None:
        self.path.unlink(missing_ok=True)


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
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime < STALE_SECONDS:
                return True
    return False

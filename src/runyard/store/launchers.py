"""Who is to start a queued run. If that process is gone, the run is lost, not queued."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from runyard.base.processes import ProcessId
from runyard.store import records

HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 120.0  # allows for NFS's attribute cache and for clocks that differ a little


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
        process = records.read(self.path, ProcessId)
        if process is None:
            return False
        return process.find() is not None if process.is_local else is_fresh(self.path)

    def retire(self) -> None:
        self.path.unlink(missing_ok=True)


def beat(path: Path) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end a job that can still finish
        path.touch()


def is_fresh(*paths: Path) -> bool:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime < STALE_SECONDS:
                return True
    return False

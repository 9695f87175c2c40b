"""Starts a job so that every process of it can be found and ended, even if its supervisor is killed."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from runyard.store.run import ATTEMPT_VARIABLE

_PR_SET_CHILD_SUBREAPER = 36
# Its input closes when the supervisor dies, however it dies.
_GUARD = 'read group; read verdict; [ "$verdict" = over ] && exit; kill -9 "-$group" 2>/dev/null; exec "$@"'


class ProcessTree:
    def __init__(self, argv: list[str], cwd: Path, env: Mapping[str, str]) -> None:
        _adopt_orphans()
        sweeper = [sys.executable, "-P", "-m", __name__, env[ATTEMPT_VARIABLE]]
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "runyard-guard", *sweeper],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        try:
            self.root = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError:
            self._guard.communicate(b"\nover\n")
            raise
        assert self._guard.stdin is not None and self.root.stdout is not None
        self._guard.stdin.write(b"%d\n" % self.root.pid)
        self.output = self.root.stdout.fileno()
        os.set_blocking(self.output, False)

    def members(self) -> list[psutil.Process]:
        """The job's living processes. Those that have ended and fallen to this process are reaped."""
        living = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, ChildProcessError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
                elif process.pid not in (self.root.pid, self._guard.pid):
                    os.waitpid(process.pid, os.WNOHANG)
        return [process for process in living if process.pid != self._guard.pid]

    def send(self, number: int) -> None:
        """Signal every process once, and wake any that is frozen so that it can act on it."""
        members = self.members()
        _send(members, number)
        _send(members, signal.SIGCONT)

    def close(self) -> None:
        """Kill what is left, and dismiss the guard."""
        with contextlib.suppress(OSError):
            os.killpg(self.root.pid, signal.SIGKILL)
        self.root.wait()
        for _ in range(100):  # one may fork while it is being listed
            if not (members := self.members()):
                break
            _send(members, signal.SIGKILL)
            psutil.wait_procs(members, timeout=0.1)
        self._guard.communicate(b"over\n")


def processes_of(attempt_folders: Iterable[str]) -> list[psutil.Process]:
    """The processes on this machine that belong to those attempts' jobs."""
    folders, found = set(attempt_folders), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(ATTEMPT_VARIABLE) in folders and process.pid != os.getpid():
                found.append(process)
    return found


def end_leftovers(attempt_folders: list[str]) -> None:
    """Kill what jobs left running when they lost their supervisors."""
    for _ in range(100):
        if not attempt_folders or not (found := processes_of(attempt_folders)):
            return
        _send(found, signal.SIGKILL)
        psutil.wait_procs(found, timeout=0.05)


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _adopt_orphans() -> None:
    """On Linux, a process whose parent ends stays in this tree, and does not pass to init."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


if __name__ == "__main__":
    end_leftovers(sys.argv[1:])

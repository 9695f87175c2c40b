"""Starts a job so that every process of it can be found and ended, even if its supervisor is killed."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from runyard.base.pulse import WATCH_VARIABLE
from runyard.store.run import ATTEMPT_VARIABLE

_PR_SET_CHILD_SUBREAPER = 36
_PREFIX = "runyard-watch-"
# Its input closes when the supervisor dies, however it dies.
_GUARD = """
groups=; while read group; do [ "$group" = over ] && exit; groups="$groups -$group"; done
kill -9 $groups 2>/dev/null; exec "$@"
"""


class ProcessTree:
    """All that this process starts, apart from the `spared` child and what that starts."""

    def __init__(self, spared: int | None = None) -> None:
        _adopt_orphans()
        self.folder = _folder_in_memory()
        self._in_use = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(self._in_use, fcntl.LOCK_SH)
        _remove_abandoned(self.folder.parent)
        self.orphan_failures: deque[tuple[str, int]] = deque(maxlen=100)  # names and exit codes
        self._spared = spared
        self._roots: list[subprocess.Popen[bytes]] = []
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "runyard-guard", sys.executable, "-P", "-m", __name__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )

    def start(
        self, argv: list[str], cwd: Path, env: Mapping[str, str], terminal: tuple[int, int] | None = None
    ) -> subprocess.Popen[bytes]:
        """`env` must name `folder` in WATCH_VARIABLE, by which the guard finds strays.

        `terminal` has the descriptors of its input and its output, in place of nothing and a pipe.
        """
        stdin, stdout = terminal or (subprocess.DEVNULL, subprocess.PIPE)
        root = subprocess.Popen(
            argv,
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._roots.append(root)
        assert self._guard.stdin is not None
        self._guard.stdin.write(b"%d\n" % root.pid)
        return root

    def listed(self) -> list[psutil.Process]:
        """The job's processes, with those that have ended and are not yet reaped. Any thread may ask."""
        others = {self._guard.pid, self._spared}
        if self._spared is not None:
            with contextlib.suppress(psutil.Error):
                others.update(child.pid for child in psutil.Process(self._spared).children(recursive=True))
        return [process for process in psutil.Process().children(recursive=True) if process.pid not in others]

    def members(self) -> list[psutil.Process]:
        """The job's living processes. Those that have ended and fallen to this process are reaped."""
        living, roots = [], {root.pid for root in self._roots}
        for process in self.listed():
            with contextlib.suppress(psutil.Error, ChildProcessError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
                elif process.pid not in roots:
                    name = process.name()
                    if code := os.waitstatus_to_exitcode(os.waitpid(process.pid, os.WNOHANG)[1]):
                        self.orphan_failures.append((name, code if code > 0 else 128 - code))
        return living

    def reap(self) -> None:
        """Clear away orphans that have ended. Listing processes is dear, so it asks first."""
        if sys.platform == "linux" and os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self.members()

    def workers(self) -> list[psutil.Process]:
        """The members, less those that serve a file system, which the others need while they save."""
        return [process for process in self._with_tasks() if not _serves_files(process)]

    def _with_tasks(self) -> list[psutil.Process]:
        """Slurm's daemon starts the tasks of the job's own srun, so they are no descendants."""
        tasks = processes_of([str(self.folder)], WATCH_VARIABLE) if "SLURM_JOB_ID" in os.environ else []
        return list({process.pid: process for process in (*self.members(), *tasks)}.values())

    def send(self, number: int) -> None:
        """Signal every process once, and wake any that is frozen so that it can act on it."""
        if number == signal.SIGKILL:
            members = self._with_tasks()
        else:  # srun would answer SIGTERM by killing its tasks
            members = [process for process in self.workers() if not _is_srun(process)]
        _send(members, number)
        _send(members, signal.SIGCONT)

    def close(self) -> None:
        """Kill what is left, and dismiss the guard."""
        for root in self._roots:
            with contextlib.suppress(OSError):
                os.killpg(root.pid, signal.SIGKILL)
        for root in self._roots:
            root.wait()
        for _ in range(100):  # one may fork while it is being listed
            if not (members := self._with_tasks()):
                break
            _send(members, signal.SIGKILL)
            psutil.wait_procs(members, timeout=0.1)
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._in_use)
        self._guard.communicate(b"over\n")


def processes_of(folders: Iterable[str], variable: str = ATTEMPT_VARIABLE) -> list[psutil.Process]:
    """The processes on this machine that belong to the jobs of those attempts' folders."""
    wanted, found = set(folders), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(variable) in wanted and process.pid != os.getpid():
                found.append(process)
    return found


def end_leftovers(folders: list[str], variable: str = ATTEMPT_VARIABLE) -> None:
    """Kill what jobs left running when they lost their supervisors."""
    for _ in range(100):
        if not folders or not (found := processes_of(folders, variable)):
            return
        _send(found, signal.SIGKILL)
        psutil.wait_procs(found, timeout=0.05)


def _is_srun(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "SLURM_JOB_ID" in os.environ and process.name() == "srun"
    return False


def _serves_files(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):  # closed meanwhile
                if os.readlink(descriptor) == "/dev/fuse":
                    return True
    return False


def _folder_in_memory() -> Path:
    """TMPDIR is often on a shared file system, and the watchdog must not hang with that."""
    with contextlib.suppress(OSError):
        return Path(tempfile.mkdtemp(prefix=_PREFIX, dir="/dev/shm"))
    return Path(tempfile.mkdtemp(prefix=_PREFIX, dir="/tmp" if os.access("/tmp", os.W_OK) else None))


def _remove_abandoned(place: Path) -> None:
    """A scheduler that kills a supervisor kills its guard too. A new folder may not be locked yet."""
    for folder in place.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(
                os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            )
            status = os.fstat(descriptor)
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > 600:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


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
    end_leftovers(sys.argv[1:], WATCH_VARIABLE)
    shutil.rmtree(sys.argv[1], ignore_errors=True)

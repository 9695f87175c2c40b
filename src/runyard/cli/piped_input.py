"""Refuses input that is piped to a command's run. No record holds it, so no retry or fork could repeat it."""

import array
import contextlib
import fcntl
import glob
import os
import stat
import termios
from collections.abc import Iterable

import psutil

from runyard.base.errors import UserError
from runyard.spec.job import Job

REMEDY = (
    "Put it in the command, as in: runyard run -- bash -c 'python train.py < input.txt'. "
    "If it is not meant for the job, add: < /dev/null"
)


def refuse_piped_input(jobs: Iterable[Job]) -> None:
    """An input that is open and idle, as CI and ssh leave it, is none."""
    if any(job.recipe is None for job in jobs) and (input_is_waiting() or _has_a_writer()):
        raise UserError(f"a job cannot read runyard's standard input, which a run does not record. {REMEDY}")


def input_is_waiting() -> bool:
    with contextlib.suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):  # one that is partly read belongs to a loop or a shell
            return status.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            waiting = array.array("i", [0])
            fcntl.ioctl(0, termios.FIONREAD, waiting)
            return waiting[0] > 0
    return False


def _has_a_writer() -> bool:
    """Whether an earlier stage of a shell's pipe, which has yet to print, has it as its output."""
    pipe = _target_of("/proc/self/fd/0")
    if not pipe.startswith("pipe:"):
        return False
    parents = {f"/proc/{parent.pid}/fd/1" for parent in psutil.Process().parents()}
    return any(_target_of(path) == pipe for path in set(glob.glob("/proc/[0-9]*/fd/1")) - parents)


def _target_of(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""

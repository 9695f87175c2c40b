"""Runs a command inside its container, and waits for what it leaves running, which the runtime would kill.

This is the image's Python, from 3.6 on, so it cannot import runyard. leftovers.py reads its report.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SET_CHILD_SUBREAPER = 36
_TICK_SECONDS = 0.05


def _code(status: int) -> int:
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _about(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return b" ".join(file.read().replace(b"\0", b" ").split())
    return b""


def _children() -> "list[int]":
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    own = b"%d" % os.getpid()
    return [pid for pid in pids if own in _about(pid, "stat").rpartition(b")")[2].split()[1:2]]


def _wait_for_the_rest(seconds: float) -> "list[bytes]":
    """The lines of the report."""
    lines, deadline = [], time.monotonic() + seconds
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended:
                name = _about(ended.si_pid, "comm")
                lines.append(b"%d %s\n" % (_code(os.waitpid(ended.si_pid, 0)[1]), name))
            elif time.monotonic() < deadline:
                time.sleep(_TICK_SECONDS)
            else:
                names = [_about(pid, "cmdline") for pid in _children()] or [b"a process"]
                return [*lines, *(b"running %s\n" % name for name in names)]
    return lines


def _main(report: str, seconds: str, runtime: str, *argv: str) -> int:
    received = []
    commands = []  # type: list[subprocess.Popen[bytes]]

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        # Podman's init signals only its child. Elsewhere every process of the job is signalled.
        for command in commands if runtime == "podman" else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(command.pid, number)

    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for number in _SIGNALS:
        signal.signal(number, on_signal)
    try:
        commands.append(subprocess.Popen(argv, close_fds=False))
    except OSError as error:
        print(f"could not start {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127
    pid, status = 0, 0
    while pid != commands[0].pid:
        pid, status = os.wait()
    commands.clear()
    if received or not status:  # after a stop, the command's children may still be saving
        with open(report, "ab") as file:
            file.writelines(_wait_for_the_rest(float(seconds)))
    return _code(status)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))

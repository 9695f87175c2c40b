"""What a command leaves running when it exits 0, as after `trainer &`."""

import contextlib
import os
import shlex
import time

import psutil

from runyard.base.units import format_duration
from runyard.launch.host.exits import Verdict, verdict_of_exit
from runyard.launch.host.process_tree import ProcessTree

_NAMED = 3
_NAME_LENGTH = 120


class Leftovers:
    """They get time to end, as libraries leave helpers for a moment. A server would never end."""

    def __init__(self, tree: ProcessTree, seconds: float, runtime: str | None) -> None:
        """`runtime` is that of the job's container."""
        self._tree, self._seconds, self._runtime = tree, seconds, runtime
        self._deadline = time.monotonic() + seconds
        tree.orphan_failures.clear()

    def verdict(self, oom_kills: int) -> Verdict | None:
        """None while there is more to wait for."""
        reported = self._reported()
        if names := [_shortened(name) for state, name in reported if state == "running"]:
            return _killed(names, "with its container")
        failures = [(name, int(state)) for state, name in reported if state.isdecimal() and int(state)]
        if self._runtime not in ("docker", "podman"):  # what these leave outside is their own
            if running := self._tree.workers():
                if time.monotonic() < self._deadline:
                    return None
                return _killed(list(map(_name_of, running)), f"{format_duration(self._seconds)} later")
            failures += self._tree.orphan_failures
        for name, code in failures:
            ending = verdict_of_exit(code, is_recipe=False, oom_kills=oom_kills)
            was_dismissed = ending.status != "failed" or ending.signal in ("SIGPIPE", "SIGKILL")
            if not was_dismissed or (ending.signal == "SIGKILL" and oom_kills):
                reason = f"{name}, which it left running, failed: {ending.reason}"
                return Verdict("failed", reason, code, True, failure=ending.failure, signal=ending.signal)
        return Verdict("done", "", 0)

    def _reported(self) -> list[tuple[str, str]]:
        """What containers/keeper.py saw."""
        if self._runtime is None:
            return []
        from runyard.launch.job.containers import REPORT

        with contextlib.suppress(FileNotFoundError):
            lines = (self._tree.folder / REPORT).read_text(errors="replace").splitlines()
            return [line.partition(" ")[::2] for line in lines]
        return []


def _killed(names: list[str], when: str) -> Verdict:
    listed = ", ".join(names[:_NAMED]) + (" and more" if names[_NAMED:] else "")
    reason = (
        f"it left {listed} running, which was killed {when}. "
        "End the script with `wait`, or have it stop what it no longer needs."
    )
    return Verdict("failed", reason, 0, failure="leftover")


def _name_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return _shortened(shlex.join(process.cmdline()) or process.name())
    return f"process {process.pid}"


def _shortened(line: str) -> str:
    """To the program alone, since a cut could split a secret."""
    return f"`{line if len(line) <= _NAME_LENGTH else os.path.basename(line.split()[0])}`"

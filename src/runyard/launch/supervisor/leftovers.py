"""What a command leaves running when it exits 0, as after `trainer &`."""

import contextlib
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

    def __init__(self, tree: ProcessTree, seconds: float) -> None:
        self._tree, self._seconds = tree, seconds
        self._deadline = time.monotonic() + seconds
        tree.orphan_failures.clear()

    def verdict(self, oom_kills: int) -> Verdict | None:
        """None while there is more to wait for."""
        running = self._tree.workers()
        if running and time.monotonic() < self._deadline:
            return None
        if running:
            names = ", ".join(map(_name_of, running[:_NAMED])) + (" and more" if running[_NAMED:] else "")
            reason = (
                f"it left {names} running, which was killed {format_duration(self._seconds)} later. "
                "End the script with `wait`, or have it stop what it no longer needs."
            )
            return Verdict("failed", reason, 0, failure="leftover")
        for name, code in self._tree.orphan_failures:
            ending = verdict_of_exit(code, is_recipe=False, oom_kills=oom_kills)
            was_dismissed = ending.status != "failed" or ending.signal in ("SIGPIPE", "SIGKILL")
            if not was_dismissed or (ending.signal == "SIGKILL" and oom_kills):
                reason = f"{name}, which it left running, failed: {ending.reason}"
                return Verdict("failed", reason, code, True, failure=ending.failure, signal=ending.signal)
        return Verdict("done", "", 0)


def _name_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        if len(line := shlex.join(process.cmdline())) <= _NAME_LENGTH:  # a cut could split a secret
            return f"`{line}`"
        return f"`{process.name()}`"
    return f"process {process.pid}"

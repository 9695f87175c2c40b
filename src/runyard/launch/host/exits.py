"""How an attempt, or one process of it, ended."""

import contextlib
import errno
import os
import signal
from pathlib import Path

import msgspec

from runyard.base.errors import Diverged, OutOfMemory
from runyard.store.records import Cause, Ending, Failure, Incident


class Verdict(msgspec.Struct, frozen=True):
    status: Ending
    reason: str = ""
    exit_code: int | None = None
    may_retry: bool = False  # on the same nodes
    cause: Cause = ""
    incident: Incident | None = None
    oom_kills: int = 0
    failure: Failure = ""
    signal: str = ""

    @classmethod
    def of(cls, incident: Incident) -> "Verdict":
        may_retry = incident.kind in ("hang", "file-system")
        failure: Failure = "silence" if incident.kind == "hang" else ""
        return cls("failed", incident.summary, None, may_retry, incident.kind, incident, failure=failure)


def failure_of(error: Exception | str) -> Failure:
    """Libraries pass on a full disk only in the system's words."""
    if isinstance(error, Diverged):
        return "diverged"
    if isinstance(error, OutOfMemory):
        return "memory"
    is_full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return "disk" if is_full else ""


def verdict_of_exit(code: int, *, is_recipe: bool, oom_kills: int) -> Verdict:
    """For a code other than 0."""
    name = signal.Signals(code - 128).name if code - 128 in set(signal.Signals) else ""
    if name in ("SIGINT", "SIGTERM", "SIGHUP"):
        return Verdict("interrupted", f"by {name}", code, may_retry=True, cause="signal", signal=name)
    reason = f"killed by {name}" if name else f"exit code {code}"
    if name == "SIGKILL" and is_recipe:  # Linux kills before Python can report
        from runyard.train.memory import REMEDY

        reason += f", {'' if oom_kills else 'perhaps '}because memory ran out. {REMEDY}"
    failure: Failure = "signal" if name else "code"
    return Verdict("failed", reason, code, may_retry=True, oom_kills=oom_kills, failure=failure, signal=name)


def oom_kills_so_far() -> int:
    """How many processes of this control group the kernel has killed for memory; 0 if it does not say."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = {"": f"{group}/memory.events", "memory": f"/memory{group}/memory.oom_control"}.get(
                controllers
            )
            if name and (path := Path(f"/sys/fs/cgroup{name}")).exists():
                return int(dict(map(str.split, path.read_text().splitlines())).get("oom_kill", 0))
    return 0

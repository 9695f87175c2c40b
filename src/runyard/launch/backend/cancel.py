"""Ending runs from outside: withdrawing a queued attempt, and cancelling."""

import functools
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from runyard.base.processes import ProcessId
from runyard.launch.host.process_tree import end_leftovers
from runyard.launch.notices.announce import announce_end
from runyard.spec.file_references import PREFIX
from runyard.store.home import Home
from runyard.store.records import Cause, DamagedRecord, Ending, Failure, Outcome, RunRecord, Start
from runyard.store.run import Attempt, Run
from runyard.store.status import LIVE, SETTLED, attempt_state, state_of, supervisor_fault

TARGET_REACHED = "another trial reached the sweep's target"


class UnmetNeed(NamedTuple):
    reason: str
    run: int


def withdraw(
    attempt: Attempt, status: Ending, reason: str = "", cause: Cause = "", needed: int | None = None
) -> bool:
    """End an attempt that has not started, by taking the claim that its supervisor would need."""
    if not attempt.claim_start(Start(supervisor=ProcessId.own(), time=time.time())):
        return False
    failure: Failure = "" if needed is None else "need"
    attempt.write_outcome(
        Outcome(status=status, reason=reason, cause=cause, failure=failure, needed=needed, time=time.time())
    )
    announce_end(attempt.run)
    return True


def withdraw_unsubmitted(attempt: Attempt, why: str) -> bool:
    """Fail an attempt that its cluster never got."""
    return withdraw(attempt, "failed", f"not submitted: {why}", "unsubmitted")


def withdraw_for_need(attempt: Attempt, need: UnmetNeed) -> bool:
    return withdraw(attempt, "failed", need.reason, needed=need.run)


def interrupt_unstarted(attempt: Attempt) -> bool:
    """End a queued attempt whose queue stops."""
    return withdraw(attempt, "interrupted", "before it started", "unstarted")


def status_of_need(home: Path, number: int) -> str:
    try:
        return state_of(Run(home / str(number))).status
    except (OSError, DamagedRecord):
        return "gone"


def unmet_need(home: Home, record: RunRecord) -> UnmetNeed | None:
    return unmet_need_by(functools.partial(status_of_need, home.path), record)


def unmet_need_by(status_of: Callable[[int], str], record: RunRecord) -> UnmetNeed | None:
    """Why the run can never start, if one that it needs has ended without success."""
    for name, numbers in record.needs.items():
        for number in numbers:
            status = status_of(number)
            # A file that a `run:` reference names is of use however its run ended.
            if status == "gone" or not (status in (*LIVE, *SETTLED) or name.startswith(PREFIX)):
                return UnmetNeed(f"it needs {name}, and run {number} is {status}", number)
    return None


def request_cancel(run: Run) -> bool:
    """Ask the run to end, wherever it is. Returns whether it has yet to; ask again until it has."""
    attempt = run.latest()
    if attempt_state(attempt).status not in (*LIVE, "lost"):
        return not attempt.is_newest()
    if withdraw(attempt, "cancelled"):
        return False
    attempt.cancel_path.touch()
    if (start := attempt.start()) is None:
        return True
    if (supervisor := start.supervisor.find()) is not None and not attempt.outcome():
        if start.supervisor.is_frozen():
            supervisor.send_signal(signal.SIGCONT)
        return True
    is_gone = supervisor_fault(attempt, start) is not None or attempt_state(attempt).status == "lost"
    if (outcome := attempt.outcome()) is None:
        if not is_gone:
            return True
        end_leftovers([attempt.folder])
        attempt.write_outcome(Outcome(status="cancelled", time=time.time()))
    elif attempt_state(attempt).status in LIVE:  # a cluster has yet to start it again
        attempt.write_outcome(replace(outcome, status="cancelled", reason="", failure="", signal=""))
    announce_end(run)
    return not attempt.is_newest()

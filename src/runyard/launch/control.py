"""Ending runs from outside: withdrawing a queued attempt, and cancelling."""

import signal
import time

from runyard.base.processes import ProcessId
from runyard.launch.process_tree import end_leftovers
from runyard.store.records import Ending, Outcome, Start
from runyard.store.run import Attempt, Run
from runyard.store.status import LIVE, attempt_state


def withdraw(attempt: Attempt, status: Ending, reason: str = "") -> bool:
    """End an attempt that has not started, by taking the claim that its supervisor would need."""
    if not attempt.claim_start(Start(supervisor=ProcessId.own(), time=time.time())):
        return False
    attempt.write_outcome(Outcome(status=status, reason=reason, time=time.time()))
    return True


def request_cancel(run: Run) -> bool:
    """Ask the run to end, wherever it is. Returns whether it has yet to; ask again until it has."""
    attempt = run.latest()
    status = attempt_state(attempt).status
    if status not in (*LIVE, "lost") or withdraw(attempt, "cancelled"):
        return False
    attempt.cancel_path.touch()
    start = attempt.start()
    if start is not None and (supervisor := start.supervisor.find()) is not None:
        if start.supervisor.is_frozen():
            supervisor.send_signal(signal.SIGCONT)
        return True
    if status == "lost":
        end_leftovers([attempt.folder])
        attempt.write_outcome(Outcome(status="cancelled", time=time.time()))
    return status != "lost"

"""Another attempt for a run that a cluster has cut short, unless it is getting nowhere."""

import time

from msgspec.structs import replace

from runyard.base.files import file_stamp
from runyard.launch.backend.cancel import withdraw
from runyard.launch.notices.announce import announce_end
from runyard.store import checkpoints
from runyard.store.metrics import attempt_rows, last_values
from runyard.store.records import Ending, Failure, Outcome
from runyard.store.run import Attempt, Run
from runyard.store.run_files import written_files
from runyard.store.script_checkpoints import can_continue
from runyard.store.status import release

PATIENCE = 3  # attempts in a row without progress


def requeue_run(run: Run, reason: str, failure: Failure = "") -> Attempt | None:
    """End the newest attempt, whose processes must be gone, and queue the next. None ends the run.

    A job that would start over uses one of its `retries`, and so does one whose nodes lost their link.
    """
    last = run.latest()
    request, outcome = last.request(), _outcome_of(last)
    is_retry = not can_continue(run, request.job) or outcome.cause == "link"
    if last.cancel_path.exists():
        conclude(last, "cancelled", "")
    elif is_retry and not request.retries_left:
        conclude(last, outcome.status, reason, failure)
    elif not is_retry and _is_stalled(run):
        conclude(last, "failed", f"{reason}; {PATIENCE} attempts in a row made no progress", failure)
    else:
        # Claimed first, so that nobody who waits for the run takes this outcome for its end.
        following = last.claim_repeat(is_retry=is_retry)
        last.write_outcome(_retold(outcome, reason, failure))
        if following is None or not (last.cancel_path.exists() and withdraw(following, "cancelled")):
            return following
    return None


def conclude(attempt: Attempt, status: Ending, reason: str, failure: Failure = "") -> None:
    """Say how the run ended, where the cluster knows better than its supervisor did."""
    attempt.write_outcome(replace(_retold(_outcome_of(attempt), reason, failure), status=status))
    release(attempt)
    announce_end(attempt.run)


def _retold(outcome: Outcome, reason: str, failure: Failure) -> Outcome:
    """Another reason makes the supervisor's own account of the failure void."""
    return (
        outcome if reason == outcome.reason else replace(outcome, reason=reason, failure=failure, signal="")
    )


def _outcome_of(attempt: Attempt) -> Outcome:
    if (outcome := attempt.outcome()) is not None:
        return outcome
    start, last_beat = attempt.start(), file_stamp(attempt.heartbeat_path)[1] / 1e9
    return Outcome(
        status="failed",
        cause="node",
        failure="",
        time=time.time(),
        seconds=max(0.0, last_beat - start.time) if start else 0.0,
        metrics=last_values(attempt.run),
    )


def _is_stalled(run: Run) -> bool:
    """Progress is a later checkpoint; for a command a later step, or if it logs none, a file written."""
    attempts = [attempt for attempt in run.attempts() if attempt.number > 0]
    earlier, recent = attempts[:-PATIENCE], attempts[-PATIENCE:]
    request = recent[-1].request()
    if len(recent) < PATIENCE or recent[0].request().launcher != request.launcher:  # a resume starts afresh
        return False
    if request.job.recipe is not None:
        began = [training.start_step for attempt in recent if (training := attempt.training())]
        return not began or all(saved.step <= min(began) for saved in checkpoints.checkpoints(run))
    if (reached := _last_step(recent)) is not None:
        return (before := _last_step(earlier)) is not None and reached <= before
    since = next((stamp for one in recent if (stamp := file_stamp(one.path / "config.json")[1])), None)
    return since is None or not any(file_stamp(file.location)[1] > since for file in written_files(run))


def _last_step(attempts: list[Attempt]) -> int | None:
    return max((row["step"] for attempt in attempts for row in attempt_rows(attempt)), default=None)

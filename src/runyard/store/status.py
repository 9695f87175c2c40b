"""The one place that decides a run's status, and the summary that listings show."""

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from runyard.base.console import notice
from runyard.store.launchers import Launcher, is_fresh
from runyard.store.metrics import last_values
from runyard.store.records import DamagedRecord, Outcome, RunRecord, Status, Values
from runyard.store.run import Attempt, Run

LIVE = ("queued", "running")
SETTLED = ("done", "stopped")  # nothing is left to do


class State(NamedTuple):
    status: Status
    reason: str = ""
    seconds: float | None = None
    outcome: Outcome | None = None

    @property
    def exit_code(self) -> int | None:
        return self.outcome.exit_code if self.outcome else None


class Summary(NamedTuple):
    run: Run
    record: RunRecord
    state: State
    metrics: Values
    tags: list[str]
    notes: list[str]


def state_of(run: Run) -> State:
    return attempt_state(run.latest())


def attempt_state(attempt: Attempt) -> State:
    if (outcome := attempt.outcome()) is None:
        state = _unfinished_state(attempt)
        # A process writes its outcome before it ends, so one that is gone may just have finished.
        if state.status != "lost" or (outcome := attempt.outcome()) is None:
            return state
    return State(outcome.status, outcome.reason, outcome.seconds, outcome)


def summarize(run: Run) -> Summary:
    try:
        names = os.listdir(run.folder)
    except OSError as error:
        raise DamagedRecord(f"{run.folder} cannot be read: {error.strerror}.") from None
    record = run.record()
    attempts = run.attempts_among(names)
    state = attempt_state(attempts[-1] if attempts else run.latest())
    metrics = state.outcome.metrics if state.outcome else None
    if metrics is None:
        metrics = {} if state.status == "queued" and len(attempts) == 1 else last_values(run)
    labels = run.labels() if "labels.json" in names else None
    tags, notes = (labels.tags, labels.notes) if labels else (record.job.tags, [])
    return Summary(run, record, state, metrics, tags, notes)


def summarize_all(runs: Iterable[Run]) -> list[Summary]:
    """A damaged run is named, and spoils only its own row."""
    summaries = []
    for run in runs:
        try:
            summaries.append(summarize(run))
        except DamagedRecord as error:
            if os.path.exists(f"{run.folder}/{Attempt.folder_name(1)}"):  # else removed, or not a run at all
                notice(f"warning: {error}")
    return summaries


def _unfinished_state(attempt: Attempt) -> State:
    if (start := attempt.start()) is None:
        if Launcher(attempt.run.path.parent, attempt.request().launcher).is_alive():
            return State("queued")
        if (start := attempt.start()) is None:
            return State("lost", "its launcher ended before starting it")
    supervisor = start.supervisor
    beating = is_fresh(attempt.heartbeat_path, attempt.path / "start.json")
    if supervisor.is_local and supervisor.find() is None:
        return State("lost", "its supervisor ended without recording an outcome")
    if beating or (supervisor.is_local and not supervisor.is_frozen()):
        return State("running", seconds=time.time() - start.time)
    return State("lost", f"its supervisor on {supervisor.host} has stopped its heartbeat")

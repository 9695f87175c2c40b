"""The one place that decides a run's status, and the summary that listings show."""

import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from runyard.base.console import notice
from runyard.base.files import revalidate
from runyard.base.units import format_duration
from runyard.store.evaluations import with_evaluations
from runyard.store.launchers import STALE_SECONDS, Launcher, is_fresh, waiting_reason
from runyard.store.metrics import last_values
from runyard.store.records import Cause, DamagedRecord, Failure, Outcome, RunRecord, Start, Status, Values
from runyard.store.remote_homes import RemoteHome, Report, report_of
from runyard.store.run import Attempt, Run
from runyard.store.tickets import Sighting, Slot, slot_of

LIVE = ("queued", "running")
SETTLED = ("done", "stopped")  # nothing is left to do
_RELEASED = "released"


class JobNews(NamedTuple):
    """What a scheduler last said of the job that holds an attempt."""

    scheduler: str
    job: str | None
    sighting: Sighting
    silence: str  # why it has not answered since

    @property
    def is_pending(self) -> bool:
        return self.sighting.phase == "pending"

    def condition(self) -> str:
        said = self.sighting.detail
        if self.is_pending:
            said = f"pending ({said})" if said else "pending"
        return f"{said}, when {self.scheduler} last answered. Now: {self.silence}" if self.silence else said

    def __str__(self) -> str:
        job = f"{self.scheduler} job {self.job}" if self.job else f"its {self.scheduler} job"
        return f"{job} is {self.condition()}"


class State(NamedTuple):
    status: Status
    reason: str = ""  # for people; code goes by the outcome and `news`
    seconds: float | None = None
    outcome: Outcome | None = None
    news: JobNews | None = None  # where the reason ends with it
    remark: str = ""  # of a run behind ssh: its reason in a few words

    @property
    def cause(self) -> Cause:
        return self.outcome.cause if self.outcome else ""

    @property
    def failure(self) -> Failure:
        return (self.outcome and self.outcome.failure) or ""

    @property
    def signal(self) -> str:
        return self.outcome.signal if self.outcome else ""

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
    ending: Values | None = None  # the last values, where `metrics` are those of another step


def state_of(run: Run) -> State:
    while True:
        state = attempt_state(attempt := run.latest())
        if state.status in LIVE:
            return state
        revalidate(run.folder)
        if attempt.is_newest():  # else a retry or a requeue came in between
            return state


def attempt_state(attempt: Attempt) -> State:
    if (outcome := attempt.outcome()) is None:
        revalidate(attempt.folder)
    if outcome is None and (outcome := attempt.outcome()) is None:
        state = _unfinished_state(attempt)
        # A process writes its outcome before it ends, so one that is gone may just have finished.
        if state.status != "lost":
            return state
        revalidate(attempt.folder)
        if (outcome := attempt.outcome()) is None:
            return state
    if may_go_on(attempt, outcome) and _is_held(attempt):
        return State("running", f"{outcome.reason}; the cluster may start it again", outcome.seconds)
    return State(outcome.status, outcome.reason, outcome.seconds, outcome)


def may_go_on(attempt: Attempt, outcome: Outcome) -> bool:
    """Whether a cluster's job has yet to decide if another attempt follows this ending."""
    is_cut_short = outcome.status == "interrupted" or outcome.cause in ("node", "link")
    if is_cut_short:
        revalidate(attempt.folder)
    return is_cut_short and outcome.status != "cancelled" and not (attempt.path / _RELEASED).exists()


def release(attempt: Attempt) -> None:
    """Say that the attempt's ending is the run's."""
    (attempt.path / _RELEASED).touch()


def supervisor_fault(attempt: Attempt, start: Start) -> str | None:
    """Why the attempt's supervisor must be taken for gone, or None while it lives."""
    supervisor = start.supervisor
    beating = is_fresh(attempt.heartbeat_path, attempt.path / "start.json")
    if supervisor.is_local and supervisor.find() is None:
        return "its supervisor ended without recording an outcome"
    if beating or (supervisor.is_local and not supervisor.is_frozen()):
        return None
    return f"its supervisor on {supervisor.host} has stopped reporting that it is alive"


def summarize(run: Run, latest: Callable[[Run], Values] = last_values) -> Summary:
    try:
        revalidate(run.folder)
        record, attempt = run.record(), Attempt(run, 1)
        while not attempt.is_newest():  # quicker than listing the folder, and they have no gaps
            attempt = Attempt(run, attempt.number + 1)
        state = attempt_state(attempt)
        if attempt.number > 1:
            earlier = sum(_seconds_run(Attempt(run, number)) for number in range(1, attempt.number))
            state = state._replace(seconds=earlier + (state.seconds or 0) or None)
        labels = run.labels() if os.access(f"{run.folder}/labels.json", os.F_OK) else None
    except OSError as error:
        raise DamagedRecord(f"{run.folder} cannot be read: {error.strerror}.") from None
    metrics = state.outcome.metrics if state.outcome else None
    if metrics is None:
        is_new = state.status == "queued" and attempt.number == 1 and record.parent is None
        metrics = {} if is_new else latest(run)
    if record.job.recipe is not None:
        metrics = with_evaluations(run, metrics)
    tags, notes = (labels.tags, labels.notes) if labels else (record.job.tags, [])
    return Summary(run, record, state, metrics, tags, notes)


def _seconds_run(attempt: Attempt) -> float:
    """One that was lost ran until its last heartbeat."""
    try:
        if (outcome := attempt.outcome()) is not None:
            return outcome.seconds
        start = attempt.start()
        return max(0.0, attempt.heartbeat_path.stat().st_mtime - start.time) if start else 0.0
    except (DamagedRecord, OSError):
        return 0.0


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


def _is_held(attempt: Attempt) -> bool:
    if not attempt.is_newest():
        return False
    if (slot := slot_of(attempt)) is not None:
        return not slot.sighting().is_over
    request = attempt.request()
    launcher = Launcher(attempt.run.path.parent, request.launcher)
    return request.target.traits.requeued_by == "launcher" and launcher.is_alive()


def _reported_state(attempt: Attempt, report: Report) -> State:
    """As its machine last told it, and how long ago if that may no longer hold."""
    seconds = report.started and time.time() - report.started
    contact = RemoteHome(attempt.run.path.parent, report.remote).contact()
    age = time.time() - contact.answered
    if report.status not in LIVE or not contact.answered or not (contact.silence or age > STALE_SECONDS):
        return State(report.status, report.reason, seconds, remark=report.remark)
    remark = f"as of {format_duration(round(age))} ago"
    reason = "; ".join(filter(None, [report.reason, remark, contact.silence]))
    return State(report.status, reason, seconds and seconds - age, remark=remark)


def _unfinished_state(attempt: Attempt) -> State:
    if (report := report_of(attempt)) is not None:
        return _reported_state(attempt, report)
    if (start := attempt.start()) is None:
        # In this order, since a launcher ends only after it has handed its runs over or started them.
        has_launcher = Launcher(attempt.run.path.parent, attempt.request().launcher).is_alive()
        if (slot := slot_of(attempt)) is not None and not slot.sighting().is_over:
            news = _news_of(slot)
            return _told("queued", news) if news.sighting.detail or news.silence else State("queued")
        if has_launcher:
            return State("queued", waiting_reason(attempt))
        revalidate(attempt.folder)
        if (start := attempt.start()) is None:
            if slot is None:
                return State("lost", "its launcher ended before starting it")
            return _told("lost", _news_of(slot))
    fault, seconds = supervisor_fault(attempt, start), time.time() - start.time
    if (slot := slot_of(attempt)) is None:
        return State("lost", fault) if fault else State("running", seconds=seconds)
    # Only a scheduler can say that its job is over. After a clean end, NFS may yet show an outcome.
    sighting = slot.sighting()
    if fault is None and sighting.phase not in ("cancelled", "failed"):
        return State("running", seconds=seconds)
    status: Status = "lost" if sighting.is_over else "queued" if sighting.phase == "pending" else "running"
    return _told(status, _news_of(slot), fault)


def _told(status: Status, news: JobNews, fault: str | None = None) -> State:
    return State(status, f"{fault}; {news}" if fault else str(news), news=news)


def _news_of(slot: Slot) -> JobNews:
    scheduler = slot.ticket.record.target.traits.title
    return JobNews(scheduler, slot.job(), slot.sighting(), slot.ticket.poll().silence)

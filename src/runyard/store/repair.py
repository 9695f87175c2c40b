"""Makes a run's damaged records again, so that it can be resumed. What was there is kept beside them."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from runyard.base.console import notice
from runyard.base.files import link_or_copy
from runyard.base.processes import ProcessId
from runyard.store import records
from runyard.store.launchers import is_fresh
from runyard.store.records import DamagedRecord, Outcome, Request, RunRecord, Start
from runyard.store.run import Attempt, Run


def repaired(runs: Iterable[Run]) -> list[Run]:
    """Those that can be read now. The others are named, and hold up none of the rest."""
    usable = []
    for run in runs:
        try:
            repair(run)
            usable.append(run)
        except DamagedRecord as error:
            records.pass_over(str(error))
    return usable


def repair(run: Run) -> None:
    """`run.json` is beyond repair, since nothing else holds the run's needs and fingerprints."""
    record = run.record()
    for attempt in run.attempts():
        if attempt.number > 0:
            _repair_attempt(attempt, record)


def _repair_attempt(attempt: Attempt, record: RunRecord) -> None:
    unknown = Outcome(status="interrupted", reason="its record was damaged", time=time.time())
    if _is_damaged(attempt.request):
        request = Request(job=record.job, code=record.code, submitted=record.created, launcher="")
        _replace(attempt.path / "request.json", request, "It runs on this machine unless you add --on.")
    if _is_damaged(attempt.outcome):
        _replace(attempt.outcome_path, unknown, "The attempt counts as interrupted.")
    if _is_damaged(attempt.start):
        if attempt.outcome() is None:
            if is_fresh(attempt.heartbeat_path):
                raise DamagedRecord(f"{attempt.path}/start.json is damaged, and the run may still be alive.")
            attempt.write_outcome(unknown)
        start = Start(supervisor=ProcessId.own(), time=record.created)
        _replace(attempt.path / "start.json", start, "Its host and hardware are no longer known.")


def _is_damaged(read: Callable[[], object]) -> bool:
    try:
        read()
    except DamagedRecord:
        return True
    return False


def _replace(path: Path, record: object, consequence: str) -> None:
    if path.exists():
        link_or_copy(path, path.with_name(f"{path.name}.damaged-{time.time_ns()}"))
    records.write(path, record)
    notice(f"warning: {path} was damaged, and has been made again. {consequence}")

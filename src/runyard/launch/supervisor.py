"""`python -m runyard.launch.supervisor ATTEMPT_FOLDER [GPUS]`: owns one run, through its retries."""

import sys
import time
import traceback
from pathlib import Path

import msgspec

from runyard.base.errors import RunyardError
from runyard.base.files import link_or_copy
from runyard.base.processes import ProcessId
from runyard.launch.execution import Execution, Verdict
from runyard.launch.inputs import Fingerprints
from runyard.launch.job_log import JobLog
from runyard.launch.machine import describe_hardware
from runyard.launch.process_tree import end_leftovers
from runyard.launch.signals import Signals
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.metrics import last_values
from runyard.store.records import Outcome, Start
from runyard.store.run import PATCH, Attempt
from runyard.store.snapshots import Snapshots


def supervise(attempt: Attempt, gpus: list[str] | None) -> None:
    signals, secrets = Signals(), Secrets.from_environment()
    request = attempt.request()
    start = Start(
        supervisor=ProcessId.own(),
        time=time.time(),
        threads=request.threads,
        gpus=gpus,
        hardware=describe_hardware(),
    )
    if not attempt.claim_start(start):
        return
    for retries_left in reversed(range(request.job.retries + 1)):
        verdict, wrote = _execute(attempt, start, secrets, signals)
        outcome = Outcome(
            status=verdict.status,
            exit_code=verdict.exit_code,
            reason=verdict.reason,
            time=time.time(),
            seconds=time.time() - start.time,
            metrics=last_values(attempt.run),
            wrote=wrote,
        )
        start = msgspec.structs.replace(start, time=time.time())
        is_unwanted = signals.received is not None or attempt.cancel_path.exists()
        # The retry is claimed first, so that nobody who waits for the run takes this outcome for its end.
        retry = (
            _claim_retry(attempt, start) if verdict.may_retry and retries_left and not is_unwanted else None
        )
        attempt.write_outcome(outcome)
        if retry is None:
            return
        attempt = retry


def _changed_inputs(attempt: Attempt, log: JobLog) -> dict[str, str]:
    """A path among a command's arguments may be where it writes, and then it is no data of the next run's."""
    home = attempt.run.path.parent
    try:
        record = attempt.run.record()
        now = Fingerprints(home).of_command(record.job, record.code) if record.job.command else {}
    except (RunyardError, OSError):
        return {}
    changed = {path: fingerprint for path, fingerprint in now.items() if record.data.get(path) != fingerprint}
    if changed and record.code is not None and record.code.snapshot is not None:
        for path in changed.keys() & set(Snapshots(home).read(record.code.snapshot).data):
            log.say(f"warning: {path} changed during the run; if the job wrote there, other runs see that.")
    return changed


def _execute(
    attempt: Attempt, start: Start, secrets: Secrets, signals: Signals
) -> tuple[Verdict, dict[str, str]]:
    log = JobLog(attempt.log_path, secrets)
    try:
        _end_earlier_jobs(attempt)
        record = attempt.run.record()
        if record.trial is not None and record.trial.values is None:
            from runyard.launch.adaptive import settle_trial

            settle_trial(attempt, record, secrets)
        verdict = Execution(attempt, start, secrets, signals, log).run()
    except (RunyardError, OSError) as error:
        verdict = Verdict("failed", secrets.scrub(str(error)))
    except Exception as error:
        log.say(traceback.format_exc())
        verdict = Verdict("failed", secrets.scrub(f"its supervisor met a fault of runyard's own: {error!r}"))
    wrote = _changed_inputs(attempt, log)
    if verdict.status != "done" and not attempt.failure_path.exists():
        log.say(f"{verdict.status}: {verdict.reason}" if verdict.reason else verdict.status)
    log.close()
    return verdict, wrote


def _end_earlier_jobs(attempt: Attempt) -> None:
    """No run executes twice at once. A recipe's worker that was only frozen stops by itself when it wakes."""
    unfinished = [
        other for other in attempt.run.attempts() if other.number < attempt.number and not other.outcome()
    ]
    if attempt.request().job.recipe is not None:
        unfinished = [
            other for other in unfinished if not ((start := other.start()) and start.supervisor.find())
        ]
    end_leftovers([other.folder for other in unfinished])


def _claim_retry(attempt: Attempt, start: Start) -> Attempt | None:
    def fill(folder: Path) -> None:
        records.write(folder / "start.json", start)
        for name in ("environment.json", PATCH):
            if (attempt.path / name).exists():
                link_or_copy(attempt.path / name, folder / name)

    return attempt.claim_next(msgspec.structs.replace(attempt.request(), submitted=time.time()), fill)


if __name__ == "__main__":
    supervise(Attempt.at(sys.argv[1]), sys.argv[2].split() if len(sys.argv) > 2 else None)

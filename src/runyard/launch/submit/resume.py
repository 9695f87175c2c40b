"""`resume`: another attempt at the same run, with only the changes that leave it the same run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import psutil

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.places import locations_in
from runyard.launch.backend.cancel import interrupt_unstarted
from runyard.launch.host.process_tree import processes_of
from runyard.launch.job.prepare import marked_settings
from runyard.launch.submit.recorded_job import code_for, relocated, revised_job
from runyard.launch.submit.reuse import changed_inputs, identity
from runyard.launch.submit.submission import Submission
from runyard.plan.overrides import Override
from runyard.spec.job import Job
from runyard.spec.secrets import MARKER
from runyard.spec.settings import FreeOnResume
from runyard.spec.values import flatten, has_key
from runyard.store import checkpoints
from runyard.store.environments import versions_of
from runyard.store.launchers import Launcher
from runyard.store.pins import Pins
from runyard.store.privacy import refuse_closed
from runyard.store.records import RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.script_checkpoints import can_continue
from runyard.store.status import LIVE, SETTLED, attempt_state

_FREE_JOB_KEYS = {
    "track",
    "notify",
    "sbatch",
    "resources",
    "retries",
    "hang_timeout",
    "resume",
    "mounts",
    "inputs",
    "name",
    "spelling",
    "config",
}
# A command has no settings class, so only a key's name can say that it is the length.
_LENGTH = re.compile(r"(?:.*\.)?(?:(?:max|num|n|total|train|training)[_-])*(?:steps|epochs|iters|iterations)")


@dataclass(frozen=True)
class ResumeOptions:
    overrides: Sequence[Override] = ()
    current_code: bool = False
    force: bool = False


@dataclass(frozen=True)
class _Continuation:
    last: Attempt
    record: RunRecord
    patch: str


def resume_runs(submission: Submission, runs: list[Run], options: ResumeOptions) -> None:
    """With several runs, those that are finished or live are passed over without complaint."""
    alone = len(runs) == 1 and not submission.sweeps
    continuations = [found for run in runs if (found := _check(submission, run, options, alone))]
    for found in continuations:
        last, job = found.last, found.record.job
        request = last.request()
        threads = request.threads if job.resources == request.job.resources else submission.threads_for(job)
        # A supervisor may be starting at this moment, for a launcher that has since ended.
        overtaken = last.start() is None and not interrupt_unstarted(last)
        if overtaken or not submission.requeue(last, found.record, threads, found.patch):
            if alone:
                raise UserError(f"run {last.run.id} has just been resumed by someone else.")
            submission.watch([last.run])
    submission.add_runs(runs)


def _check(submission: Submission, run: Run, options: ResumeOptions, alone: bool) -> _Continuation | None:
    last, record = run.latest(), relocated(run.record(), submission.home)
    status = attempt_state(last).status
    if status in LIVE and not (options.force or _is_frozen(last)):
        if alone and (options.overrides or options.current_code or not _is_orphan(last)):
            raise UserError(
                f"run {run.id} is still {status}. Follow it with `runyard logs -f {run.id}`, or cancel it."
            )
        if alone:
            notice(f"Run {run.id} is still running, without the terminal that started it; waiting for it.")
        submission.watch([run])
        return None
    if record.trial is not None and record.trial.values is None:  # its job is not yet chosen
        job = record.job
        submission.check(job)
        return _Continuation(last, record, code_for(submission, run, record, job, current=False)[1])
    is_finished = status in SETTLED and not (alone and (status == "stopped" or _lost_its_end(run)))
    job = record.job
    if options.overrides or not is_finished:
        job = revised_job(run, options.overrides, submission.secrets, current_code=options.current_code)
    if not _check_changes(run, record.job, job, options.overrides) and is_finished:
        if alone:
            longer = f" To train it further: runyard resume {run.id} train.steps=N" if job.recipe else ""
            notice(f"Run {run.id} is already done.{longer}")
        return None
    refuse_closed(run)
    submission.check(job)
    code, patch = code_for(submission, run, record, job, current=options.current_code)
    declared = submission.fingerprints.of_inputs(job)
    continues = can_continue(run, job)
    if continues and (changed := changed_inputs(record.data, declared)):
        raise UserError(
            f"{' and '.join(changed)} changed since run {run.id} was made, so it cannot continue. Put that "
            f"back, or start afresh with `runyard fork {run.id}`. If the change does not matter to the job, "
            f"use `runyard resume {run.id} inputs=null`."
        )
    if job.recipe is not None:
        _check_recipe_data(submission, run, job, options)
    elif not continues and not alone and (last.path / "config.json").exists():  # its own log says so too
        notice(f"Run {run.id} has no `resume:`, so its command starts over.")
    data = record.data if continues else declared
    revised = msgspec.structs.replace(record, job=job, code=code, data=data)
    if not _is_as_submitted(submission, last, record, revised):
        revised = msgspec.structs.replace(revised, identity="")
    return _Continuation(last, revised, patch)


def _is_as_submitted(submission: Submission, last: Attempt, before: RunRecord, after: RunRecord) -> bool:
    """Whether the run can still stand in for a new one of the job that it was submitted as."""
    then, now = last.environment(), submission.environment(after.job)
    return (
        identity(before.job, before.job.inputs, before.code, before.data, last.request().target)
        == identity(after.job, after.job.inputs, after.code, after.data, submission.target)
        and then is not None
        and (then.runyard, versions_of(then.expected)) == (now.runyard, versions_of(now))
    )


def _check_changes(run: Run, before: Job, after: Job, overrides: Sequence[Override]) -> bool:
    """Refuse what would make it another experiment. Returns whether it has become longer."""
    old, new = flatten(before.config), flatten(after.config)
    typed = [f"{item.key}." for item in overrides if has_key(after.config, item.key)]
    # Any other new key is a default of a later release.
    new = {key: value for key, value in new.items() if key in old or f"{key}.".startswith(tuple(typed))}
    for name in set(Job.__struct_fields__) - _FREE_JOB_KEYS:
        old |= flatten({f"job.{name}": getattr(before, name)})
        new |= flatten({f"job.{name}": getattr(after, name)})
    is_longer = False
    for key in sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
        is_length = key in ("train.steps", "train.epochs") if after.recipe else _LENGTH.fullmatch(key)
        if is_length and not _is_less(new.get(key), old.get(key)):
            is_longer = True
        elif not (MARKER.search(str(old.get(key))) or (after.recipe and _is_free(after, key, old.get(key)))):
            shown = key.removeprefix("job.")
            raise UserError(
                f"a resume is the same run, so it cannot {'shorten' if is_length else 'change'} {shown}. "
                f"For a new run with that change: runyard fork {run.id} {shown}=..."
                + (" (add --at last to continue from its checkpoint)" if after.recipe else "")
            )
    return is_longer


def _check_recipe_data(submission: Submission, run: Run, job: Job, options: ResumeOptions) -> None:
    code_of = None if options.current_code else run
    (now,) = submission.recipe_data([job], code_of=code_of, continuing=run, held=[Pins.of(run)])
    if changed := changed_inputs(run.record().data, now.data):
        raise UserError(
            f"{' and '.join(changed)} changed since run {run.id} was made, so it cannot continue. "
            f"Restore the data, or train on it as it is now with: runyard fork {run.id}"
        )


def _is_free(job: Job, key: str, old: Any) -> bool:
    if any(f"{key}.".startswith(f"{marked}.") for marked in marked_settings(job.recipe, FreeOnResume)):
        return True
    # Data may have moved. Its fingerprints show whether it is the same.
    return key.startswith("data.") and bool(locations_in(old))


def _is_less(new: Any, old: Any) -> bool:
    if new is None or old is None:  # steps in place of epochs: the trainer compares them
        return False
    return not (isinstance(new, int | float) and isinstance(old, int | float) and new >= old)


def _is_orphan(attempt: Attempt) -> bool:
    """Running on this machine, with its launcher gone."""
    start, launcher = attempt.start(), Launcher(attempt.run.path.parent, attempt.request().launcher)
    return start is not None and start.supervisor.is_local and not launcher.is_alive()


def _is_frozen(attempt: Attempt) -> bool:
    """Stopped by a signal on this machine, so that it can be seen not to be running."""
    start = attempt.start()
    if start is None or not start.supervisor.is_local:
        return False
    try:
        states = {process.status() for process in processes_of([attempt.folder])}
    except psutil.Error:
        return False
    return start.supervisor.is_frozen() or psutil.STATUS_STOPPED in states


def _lost_its_end(run: Run) -> bool:
    """Whether a finished recipe's last checkpoint is gone or damaged, and has to be made again."""
    training = run.latest().training()
    if training is None or training.total_steps == 0:
        return False
    stored = checkpoints.checkpoints(run)
    return not stored or stored[-1].step < training.total_steps or stored[-1].damage() is not None

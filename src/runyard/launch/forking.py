"""`fork`: a new run with another's settings and code, afresh or from one of its checkpoints."""

import functools
import time
from collections.abc import Sequence

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.launch.machine import this_machine
from runyard.launch.preparation import check_runnable, model_dir_of, recipe_data, with_starting_run
from runyard.launch.recorded import code_for, revised_job
from runyard.launch.submission import Submission
from runyard.plan.overrides import Override
from runyard.spec.values import assign
from runyard.store import checkpoints
from runyard.store.records import Parent, RunRecord
from runyard.store.run import Run


def fork_run(
    submission: Submission, parent: Run, overrides: Sequence[Override], *, at: str | None, current_code: bool
) -> None:
    origin, secrets = parent.record(), submission.secrets
    if origin.trial is not None and origin.trial.values is None:
        raise UserError(f"run {parent.id} has not started, so its sweep has not yet chosen its values.")
    if at is not None and origin.job.recipe is None:
        raise UserError(
            f"run {parent.id} is a command, whose checkpoints runyard cannot read, so --at does not apply. "
            f"Fork it afresh, and point a setting of its own at a file under {parent.folder}."
        )
    job = with_starting_run(
        revised_job(parent, overrides, secrets, current_code=current_code), submission.home
    )
    if model_dir_of(job) and model_dir_of(job) == model_dir_of(origin.job):
        notice(f"note: {model_dir_of(job)} is run {parent.id}'s; train.model_dir=... gives the fork its own.")
        job = job.but(config=assign(job.config, "train.model_dir", None))
    check_runnable(job, secrets)
    checkpoint = None if at is None else checkpoints.choose(parent, at)
    code, patch = code_for(submission, parent, origin, job, current=current_code)
    if job.recipe is not None:
        continuing, step = (parent, str(checkpoint.step)) if checkpoint else (None, None)
        data = recipe_data(
            [job], secrets, code_of=None if current_code else parent, continuing=continuing, at=step
        )[0]
    else:
        data = submission.fingerprints.of_command(job, code)
    record = RunRecord(
        id=submission.home.reserve_runs(1)[0],
        created=time.time(),
        job=job,
        code=code,
        data=data,
        file=origin.file,
        parent=Parent(id=parent.id, step=checkpoint.step if checkpoint else None),
        needs=_needs_of(submission, origin, job.needs),
    )
    # The parent's thread count is part of what gave its bits.
    same_resources = (job.resources, job.env) == (origin.job.resources, origin.job.env)
    threads = parent.latest().request().threads if same_resources else this_machine().threads_for(job, 1)
    inherit = functools.partial(checkpoints.inherit, checkpoint) if checkpoint else None
    submission.runs.append(submission.create(record, threads, patch, inherit))


def _needs_of(submission: Submission, origin: RunRecord, names: list[str]) -> dict[str, list[int]]:
    return {
        name: origin.needs.get(name) or [run.id for run in submission.home.select([name])] for name in names
    }

"""What `resume` and `fork` share: a recorded job with overrides, its secrets, and its code."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from runyard.base.console import notice_once
from runyard.base.errors import UserError
from runyard.launch.job.own_recipe import own_recipe_jobs
from runyard.launch.job.prepare import needs_code
from runyard.launch.project.recorded_secrets import learn_secrets
from runyard.launch.submit.submission import Submission, patch_of
from runyard.plan.overrides import Override
from runyard.plan.planner import revise
from runyard.spec.dialects import read_drafts
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.store.home import Home
from runyard.store.records import Code, RunRecord
from runyard.store.run import Run
from runyard.store.snapshots import Snapshots


def revised_job(run: Run, overrides: Sequence[Override], secrets: Secrets, *, current_code: bool) -> Job:
    job = recall(run, secrets).job
    return (
        revise(job, overrides, own_recipe_jobs(secrets, None if current_code else run)) if overrides else job
    )


def recall(run: Run, secrets: Secrets) -> RunRecord:
    """The run's record, with `secrets` given what they can be of those that it had."""
    record = relocated(run.record(), Home.of(run))
    if record.job.recipe is None and record.job.command is None:
        raise UserError(f"run {run.id} was imported from a log, so it has nothing to run.")
    recover_secrets(record.job, record.file, secrets)
    if (environment := run.latest().environment()) is not None:
        for name in set(environment.secrets) - os.environ.keys() - secrets.values.keys():
            notice_once(f"warning: the secret {name} was set at submission, but is not set now.")
    return record


def relocated(record: RunRecord, home: Home) -> RunRecord:
    """If the project's folder is gone, as after a move or an import, today's takes its place."""
    if record.code is None or os.path.isdir(record.code.root):
        return record
    job = record.job.but(directory=moved_folder(record.job.directory, record.code, home))
    return replace(
        record, job=job, code=replace(record.code, root=moved_folder(record.code.root, record.code, home))
    )


def moved_folder(folder: str, code: Code, home: Home) -> str:
    """Where a folder of a project that is gone is looked for today."""
    root = (
        home.path.parent if home.is_in_project and Path.cwd().is_relative_to(home.path.parent) else Path.cwd()
    )
    notice_once(f"note: {code.root} is gone, so data outside the snapshot is looked for in {root}.")
    return os.path.normpath(root / os.path.relpath(folder, code.root))


def recover_secrets(holder: object, file: str | None, secrets: Secrets) -> None:
    """Secrets that are not in the environment may still be in the job file."""
    if (names := secrets.unresolved(holder)) and file is not None:
        found = Secrets.from_environment()
        with contextlib.suppress(UserError):
            for draft in read_drafts(Path(file)):
                found.conceal(draft.data)
        secrets.values |= {name: found.values[name] for name in names if name in found.values}


def code_for(
    submission: Submission, run: Run, record: RunRecord, job: Job, *, current: bool
) -> tuple[Code | None, str]:
    """The code that a continuation runs, and its uncommitted changes."""
    if not needs_code(job):
        return None, ""
    in_place = record.code is not None and record.code.snapshot is None
    if record.code is not None and not (current or in_place):
        if not Path(job.directory).is_relative_to(record.code.root):
            raise UserError(f"{job.directory} is outside the code of run {run.id}; add --code current.")
        if record.code.snapshot is not None:
            Snapshots(run.path.parent).check(record.code.snapshot, Path(record.code.root))
        learn_secrets(run, record.code, submission.secrets, record.file)  # or else refuse now
        return record.code, patch_of(run.latest())
    return submission.capture(job, Path(record.file) if record.file else None, in_place=in_place)

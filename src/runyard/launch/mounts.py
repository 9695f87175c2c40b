"""Shows a job files at the absolute paths that it expects."""

from pathlib import Path

from runyard.base.errors import UserError
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.store.records import RunRecord
from runyard.store.run import Attempt


def check_mounts(job: Job) -> None:
    """At submission, before any run is made."""
    if job.mounts:
        raise UserError("this version cannot mount folders.")


def with_mounts(
    argv: list[str], cwd: Path, job: Job, attempt: Attempt, record: RunRecord, secrets: Secrets
) -> list[str]:
    """In the supervisor: the arguments that run `argv` with the job's mounts."""
    return argv

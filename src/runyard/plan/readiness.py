"""What `run` still needs for a job that `plan` can already show."""

import os

from runyard.plan.mounting import is_open, lacking_mounts
from runyard.plan.suggestions import something_to_run
from runyard.spec.draft import UNSET, Draft
from runyard.spec.job import Job
from runyard.spec.values import leaves


def missing_for(job: Job, draft: Draft) -> list[str]:
    """Each as the end of a sentence that starts with "`run` needs"."""
    missing = [something_to_run(job, draft)] if job.command is None and job.recipe is None else []
    if job.recipe is None:
        unset = [key for key, value in leaves(job.config) if value == UNSET]
        missing += [f"a value for {key}: {key}=VALUE, or --sweep {key}=A,B" for key in unset]
    if not os.path.isdir(job.directory):
        missing.append(
            f"the folder {job.directory}, where the command starts; for another, add directory=PATH"
        )
    return missing + lacking_mounts(job)


def idle_mounts(job: Job) -> list[str]:
    return [path for path, mount in job.mounts.items() if mount.optional and is_open(mount)]

"""What is settled before any run is made: that the job fits, its data is sound, and what it consists of."""

import os
from pathlib import Path

from runyard.base.errors import UserError
from runyard.launch.job_setting import grace_of
from runyard.launch.machine import this_machine
from runyard.launch.mounts import check_mounts
from runyard.launch.shell_lines import check_shell_line
from runyard.launch.worker_calls import call_worker, call_worker_for
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.template import env_of
from runyard.spec.values import assign
from runyard.store.home import Home
from runyard.store.run import Run


def needs_code(job: Job) -> bool:
    """False for a built-in recipe, whose code is runyard's own."""
    return job.recipe is None or ":" in job.recipe


def check_runnable(job: Job, secrets: Secrets) -> None:
    this_machine().check(job)
    check_mounts(job)
    check_shell_line(job)
    grace_of(job)
    if names := secrets.unresolved(job):
        raise UserError(
            f"{job.name} needs a secret that runyard does not keep: set the variable {' and '.join(names)}, "
            "or give the setting again as KEY=VALUE."
        )


def model_dir_of(job: Job) -> str | None:
    return job.config["train"].get("model_dir") if job.recipe else None


def with_starting_run(job: Job, home: Home) -> Job:
    """`train.init_from=29` or `29@best` as that run's folder. Any other name is left for the recipe."""
    reference = job.config["train"]["init_from"] if job.recipe else None
    if not reference or os.path.isabs(reference):
        return job
    name, at_sign, at = reference.partition("@")
    if not (
        name.isdecimal() or name == "last" or any(record.job.name == name for _, record in home.records())
    ):
        return job
    return job.but(config=assign(job.config, "train.init_from", f"{home.run(name).folder}{at_sign}{at}"))


def recipe_data(
    jobs: list[Job],
    secrets: Secrets,
    *,
    code_of: Run | None = None,
    continuing: Run | None = None,
    at: str | None = None,
) -> list[dict[str, str]]:
    """Prepare the jobs' data, which checks it, and return each job's fingerprints."""
    first = jobs[0]
    request = {
        "recipe": first.recipe,
        "configs": [job.config for job in jobs],
        "run": continuing and continuing.folder,
        "at": at,
    }
    if code_of is not None and needs_code(first):
        return call_worker_for(code_of, "prepare", request, secrets)
    code_in = Path(first.directory) if needs_code(first) else None
    return call_worker("prepare", request, code_in=code_in, env=env_of(first), secrets=secrets)

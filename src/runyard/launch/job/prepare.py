"""What is settled before any run is made: that the job fits, its data is sound, and what it consists of."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from runyard import recipes
from runyard.base.errors import UserError
from runyard.launch.job.mounts import check_mounts
from runyard.launch.job.shell import check_shell_line
from runyard.launch.job.variables import check_durations
from runyard.launch.job.worker import call_worker, call_worker_for
from runyard.spec.job import Job, Resources, is_own_recipe
from runyard.spec.secrets import Secrets
from runyard.spec.settings import NamesARun, marked_fields, validate
from runyard.spec.template import env_of
from runyard.spec.values import assign, has_key, lookup
from runyard.store.home import Home
from runyard.store.pins import Pins
from runyard.store.run import Run


def needs_code(job: Job) -> bool:
    """False for a built-in recipe, whose code is runyard's own."""
    return job.recipe is None or job.has_own_recipe


def check_runnable(job: Job, secrets: Secrets) -> None:
    check_mounts(job)
    check_shell_line(job)
    check_durations(job)
    if names := secrets.unresolved(job.but(notify=[])):
        raise UserError(
            f"{job.name} needs a secret that runyard does not keep: set the variable {' and '.join(names)}, "
            "or give the setting again as KEY=VALUE."
        )


def model_dir_of(job: Job) -> str | None:
    return job.config["train"].get("model_dir") if job.recipe else None


@functools.cache
def marked_settings(recipe: str | None, marker: type) -> tuple[str, ...]:
    """The dotted keys that a recipe's settings mark so.

    The shared settings' marks hold in every recipe, even one that gives such a setting another default.
    They are all that a user's own recipe has, since only the worker may import its class.
    """
    if recipe is None:
        return ()
    from runyard.train.config import RecipeConfig

    kind = RecipeConfig if is_own_recipe(recipe) else recipes.config_class(recipe)
    return tuple(marked_fields(RecipeConfig, marker) | marked_fields(kind, marker))


def with_starting_run(job: Job, home: Home) -> Job:
    """`train.init_from=29` or `29@best` as that run's folder. Any other name is left for the recipe."""
    for key in marked_settings(job.recipe, NamesARun):
        reference = lookup(job.config, key) if has_key(job.config, key) else None
        if not isinstance(reference, str) or not reference or os.path.isabs(reference):
            continue
        name, at_sign, at = reference.partition("@")
        if name.isdecimal() or name == "last" or any(record.job.name == name for _, record in home.records()):
            job = job.but(config=assign(job.config, key, f"{home.run(name).folder}{at_sign}{at}"))
    return job


def prerequisite_of(job: Job) -> Job | None:
    """The job that a built-in recipe's settings call for first, unless its own `needs` has one so named."""
    if job.recipe is None or job.has_own_recipe:
        return None
    from runyard.train.config import ConfigWithPrerequisite

    kind = recipes.config_class(job.recipe)
    first = validate(kind, job.config).prerequisite() if issubclass(kind, ConfigWithPrerequisite) else None
    if first is None or first.name in job.needs:
        return None
    wanted = job.resources
    return Job(
        name=first.name,
        directory=job.directory,
        recipe=first.recipe,
        config=validate(recipes.config_class(first.recipe), first.config).model_dump(mode="json"),
        # The variables may say where the data is. A tracker's would only keep the run from being reused.
        env={name: value for name, value in env_of(job).items() if not name.startswith("WANDB_")},
        resources=Resources(
            gpus=wanted.gpus and min(wanted.gpus, 1), cpus=wanted.cpus, memory=wanted.memory, time=wanted.time
        ),
        image=job.image,
        retries=job.retries,
    )


class Reads(msgspec.Struct):
    """What a job will read besides its code."""

    data: dict[str, str]  # a fingerprint for each input
    pins: Pins = msgspec.field(default_factory=Pins)


def recipe_data(
    jobs: list[Job],
    secrets: Secrets,
    *,
    held: Sequence[Pins] = (),
    code_of: Run | None = None,
    continuing: Run | None = None,
    at: str | None = None,
    elsewhere: bool = False,
) -> list[Reads]:
    """Prepare the jobs' data, which checks it, and pin their starting weights.

    `held` has, for each job, the pins of an earlier run that hold for it too.
    `elsewhere` says that the jobs will run on another machine, so this one need not have their device.
    """
    first = jobs[0]
    request = {
        "recipe": first.recipe,
        "configs": [job.config for job in jobs],
        "held": held or [Pins()] * len(jobs),
        "run": continuing and continuing.folder,
        "at": at,
        "elsewhere": elsewhere,
    }
    if code_of is not None and needs_code(first):
        found = call_worker_for(code_of, "prepare", request, secrets)
    else:
        code_in = Path(first.directory) if needs_code(first) else None
        found = call_worker("prepare", request, code_in=code_in, env=env_of(first), secrets=secrets)
    return msgspec.convert(found, list[Reads])

"""A fork's overrides of settings that its parent's script reported, and that may not have been typed."""

from collections.abc import Sequence
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.plan.flags import switch_field
from runyard.plan.hydra import is_hydra_job
from runyard.plan.overrides import Override, config_key, job_key_of
from runyard.spec.dialects.python_script import script_of
from runyard.spec.job import Job
from runyard.spec.job_file import draft_of
from runyard.spec.values import assign, has_key
from runyard.store.query.reported import plain_key
from runyard.store.reported import Option, read_options, read_reported
from runyard.store.run import Run

_SWEPT = "sweep.parameters."


def check_job_keys(job: Job, parent: Run, overrides: Sequence[Override]) -> None:
    """A key such as `name` may be the script's as well as runyard's."""
    if job.recipe is not None:
        return
    draft, reported = draft_of(job), read_reported(parent)
    for key in (item.key for item in overrides if job_key_of(item.key, draft) == item.key):
        is_reported = any(known == key or known.startswith(f"{key}.") for known in reported)
        if is_reported and is_hydra_job(draft):
            raise UserError(
                f"{key} is a key of both the script and runyard. "
                f"Write config.{key}=VALUE for the script's, or job.{key}=VALUE for runyard's."
            )
        if is_reported or (not reported and "." not in key and is_hydra_job(draft)):
            notice(f"note: {key}= sets runyard's own key. For the script's, write config.{key}=VALUE.")


def with_reported_options(job: Job, parent: Run, overrides: Sequence[Override]) -> Job:
    """The command gains a field for each overridden setting whose flag the script's parser reported."""
    if job.recipe is not None or not isinstance(job.command, list):
        return job
    script, draft = script_of(job.command, Path(job.directory)), draft_of(job)
    options = read_options(parent, script.path.name) if script.path else {}
    head, own = job.command[: script.at + 1], job.command[script.at + 1 :]
    config = job.spelled_config()
    for override in overrides:
        job_key = job_key_of(override.key, draft)
        if job_key is not None and not job_key.startswith(_SWEPT):
            continue
        typed = config_key((job_key or override.key).removeprefix(_SWEPT), draft)
        if (option := options.get(plain_key(typed))) is None:
            continue
        if has_key(config, typed):
            off = switch_field(typed, option.opposite)
            own = [off if word == switch_field(typed) else word for word in own]
        elif _can_follow(own, option):
            named = (flag[2:] for flag in option.flags if plain_key(flag[2:]) == plain_key(typed))
            key = next(named, typed)
            if words := _words_for(key, option):
                own, config = [*own, *words], assign(config, key, None)
    return job.but(command=[*head, *own]).with_config(config) if options else job


def _can_follow(words: list[str], option: Option) -> bool:
    """Not if the setting was typed under another name, which the record would go on showing."""
    spellings = {*option.flags, option.opposite}
    fields = tuple(f"{{{flag[2:]}:" for flag in spellings if flag)
    is_typed = any(word.partition("=")[0] in spellings or word.startswith(fields) for word in words)
    return not is_typed and "--" not in words


def _words_for(key: str, option: Option) -> list[str]:
    flag = f"--{key}" if f"--{key}" in option.flags else option.flags[0]
    if option.takes == "nothing":
        return [switch_field(key, option.opposite)] if flag == f"--{key}" else []
    return [f"{flag}={{{key}}}"] if option.takes == "word" else [flag, f"{{{key}:words}}"]

"""`--recipe`: a recipe runs in place of a file's program, with that program's settings translated."""

import dataclasses
import functools
import importlib
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from runyard import recipes
from runyard.base.errors import UserError
from runyard.plan import checks
from runyard.plan.fetch import fetch_text
from runyard.plan.mounts import is_open, with_local_paths
from runyard.spec.dialects import graphcore
from runyard.spec.draft import COMMAND_LINE, Draft
from runyard.spec.flag_table import Original, Translation, mount_over
from runyard.spec.job import Command, Job, Mount, is_own_recipe
from runyard.spec.job_file import read_job_file
from runyard.spec.settings import Settings, setting_keys
from runyard.spec.template import FIELD, command_of, env_of, escape
from runyard.spec.values import Tree, as_text, flatten, lookup, plain

Translator = Callable[[Original], Translation]

_MARKER = re.compile(r"<(secret|run):([\w.-]+)>")
_HIDDEN_MARKER = re.compile(r"@@(secret|run)@([\w.-]+)@@")  # to the shell, < and > would be redirections


def stand_in(
    draft: Draft, as_filed: Draft, recipe: str, flags: Sequence[str], *, may_fetch: bool = False
) -> Draft:
    """The recipe's draft. Its `config` and sweep stay the original's, to be translated trial by trial.

    The devices come from the draft `as_filed`, since resources that are typed must not change the batch.
    """
    job, filed = read_job_file(draft).job("", draft.directory), read_job_file(as_filed).resources
    notes = list(draft.notes)
    typed = {key for key, place in draft.places.items() if place == COMMAND_LINE}
    resources = {
        key: value
        for key, value in (draft.data.get("resources") or {}).items()
        if key == "time" or "sbatch" in draft.data or typed & {"resources", f"resources.{key}"}
    }
    if dropped := [key for key in ("cpus", "memory") if getattr(filed, key) and key not in resources]:
        notes.append(
            f"The file's {' and '.join(dropped)} were for its own program, so they are not reserved."
        )
    original: Tree = {
        "command": job.command,
        "flags": list(flags),
        "directory": job.directory,
        "devices": filed.nodes * max(1, int(filed.gpus or 1)),
        "fetched": {} if may_fetch else None,  # texts by URL
    }
    data = {
        key: value
        for key, value in draft.data.items()
        if key not in ("command", "resume", "metrics", "image")
    }
    data |= {"recipe": recipe, "resources": resources, "directory": os.getcwd()}
    places = {**draft.places, "recipe": COMMAND_LINE}
    return dataclasses.replace(draft, data=data, places=places, notes=notes, original=original)


def translator_of(recipe: str) -> Translator:
    """A built-in recipe's `flags.FLAGS`, or the `flags` of the user's own class."""
    if is_own_recipe(recipe):
        found, lacking = (
            getattr(recipes.recipe_class(recipe), "flags", None),
            "its class has no `flags` table",
        )
    else:
        module, lacking = f"{recipes.__name__}.{recipe}.flags", "this version has no table of flags for it"
        try:
            found = importlib.import_module(module).FLAGS
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
            found = None
    if found is None:
        raise UserError(f"the recipe {recipe} cannot take another program's settings: {lacking}.")
    return found


def translate(
    job: Job, draft: Draft, kind: type[Settings], typed: Sequence[str], on_top: Tree
) -> tuple[Translation, Path]:
    """`job` holds the original's config. Also returns the folder that relative paths start from."""
    assert draft.original is not None and job.recipe is not None
    table, config = translator_of(job.recipe), job.spelled_config()
    job = job.but(command=_without_whole_config(draft.original["command"]))
    # Amulet's parameters are only blanks in a command, so one that it does not use sets nothing.
    loose = checks.unused_keys(job.but(env=_own_variables(job.env)))
    if draft.dialect == "amulet":
        loose = [key for key in loose if key in typed]
    batch = graphcore.batch_of(config) if draft.dialect == "graphcore" else None
    original = Original(
        settings={key: lookup(config, key) for key in loose},
        env=env_of(job),
        mounts=job.mounts,
        directory=Path(draft.original["directory"]),
        devices=batch.replicas if batch else draft.original["devices"],
        recipe_keys=setting_keys(kind),
        typed={key: plain(value) for key, value in flatten(on_top).items()},
        fetch=functools.partial(fetch_text, draft),
    )
    notes: list[str] = []
    if (command := command_of(job)) is not None:
        original = _with_training_command(original, command, notes)
    # What was typed as KEY=VALUE comes last, and so wins over a flag of the same name.
    last = [f"--{key}={as_text(original.settings[key])}" for key in typed if key in original.settings]
    flags = [*original.flags, *draft.original["flags"], *last]
    translation = table(
        dataclasses.replace(original, flags=flags, settings=_nested(original.settings, config))
    )
    translation.notes[:0] = notes
    return translation, original.directory


def finished(job: Job, translation: Translation) -> Job:
    """The recipe reads local paths, so of the mounts only those stay that its config still waits for."""
    config = with_local_paths(job.config, job.mounts)
    waiting: dict[str, Mount] = {}
    for key, value in flatten(config).items():
        for text in [
            item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)
        ]:
            point = mount_over(text, job.mounts)
            if FIELD.search(text) or (point and not (job.mounts[point].source or is_open(job.mounts[point]))):
                raise UserError(
                    f"{key} would be {text}, a path that only the original program has; set {key}=PATH."
                )
            if point and is_open(job.mounts[point]):
                waiting[point] = Mount(dataset=job.mounts[point].dataset)
    notes = list(translation.notes)
    resources = job.resources
    processes = resources.nodes * (resources.processes or int(resources.gpus or 1) or 1)
    if translation.devices > 1 and config["train"]["device"] == "xla":
        notes.append(
            f"The original runs on {translation.devices} devices. This run takes all of the TPU's, and keeps "
            f"the global batch of {config['train']['batch_size']} by accumulating if they are fewer."
        )
    elif translation.devices > max(config["parallel"]["data"] or 1, processes):
        notes.append(
            f"The original runs on {translation.devices} devices. This run goes ahead on fewer, and keeps "
            f"the global batch of {config['train']['batch_size']} by accumulating."
        )
    needs = list(dict.fromkeys(job.needs + translation.needs))
    track = list(dict.fromkeys(job.track + translation.track))
    env = {name: escape(value, config) for name, value in translation.env.items()} | _own_variables(job.env)
    job = job.but(config=config, mounts=waiting, env=env, needs=needs, track=track)
    return job.but(notes=notes, missing=translation.missing)


def _own_variables(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not FIELD.search(value)}


def _without_whole_config(command: Command | None) -> Command | None:
    """The table gets such a config as settings."""
    if not isinstance(command, list):
        return command
    return [word for word in command if not re.fullmatch(r"\{\*:(?:json|flags)\}|<run:config>", word)]


def _nested(settings: Tree, config: Tree) -> Tree:
    """`config` itself where all of it counts, so that a rule can take a whole section."""
    return config if settings.keys() == flatten(config).keys() else settings


def _with_training_command(original: Original, command: Command, notes: list[str]) -> Original:
    from runyard.spec.dialects.shell import Word
    from runyard.spec.dialects.shell.python_command import find_python
    from runyard.spec.dialects.shell.variables import text_of

    if isinstance(command, str):
        return _from_shell(original, command, notes)
    is_shell = posixpath.basename(command[0]) in ("sh", "bash") and len(command) > 2
    if is_shell and re.fullmatch(r"-[a-z]*c", command[1]):
        return _from_shell(original, command[2], notes)
    if found := find_python([Word(word) for word in command]):
        flags = [text_of(word) for word in found.arguments]
        return dataclasses.replace(original, program=text_of(found.program), flags=flags)
    start = 0 if command[0].startswith("-") else 1
    return dataclasses.replace(original, program=command[0] if start else None, flags=command[start:])


def _from_shell(original: Original, line: str, notes: list[str]) -> Original:
    from runyard.spec.dialects.shell import read_launch_script

    def hidden(text: str) -> str:
        return _MARKER.sub(r"@@\1@\2@@", text)

    def shown(text: str) -> str:
        text = re.sub(rf"{re.escape(str(path))}:(\d+):", r"line \1 of the command:", text)
        return _HIDDEN_MARKER.sub(r"<\1:\2>", text.replace(str(path), "the command"))

    path = original.directory / "<command>"
    env = {**os.environ, **{name: hidden(value) for name, value in original.env.items()}}
    env |= {name: "0" for name, value in original.env.items() if value == "<run:node_rank>"}
    try:
        script = read_launch_script(hidden(line), path, env)
    except UserError as error:
        raise UserError(shown(str(error))) from None
    notes += map(shown, script.notes)
    if "\n" in line.strip():
        notes.append(
            f"The recipe takes the flags of {script.program}; the command's other lines are not run."
        )
    return dataclasses.replace(
        original,
        program=script.program,
        flags=[shown(word.text) for word in script.flags],
        env={**original.env, **{name: shown(word.text) for name, word in script.env.items()}},
        directory=script.directory,
    )

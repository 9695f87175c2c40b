"""Checks that a job says what to run, has what it needs, and passes its settings to its program."""

import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator

from runyard import recipes
from runyard.base.errors import UserError, did_you_mean
from runyard.plan.mounts import is_open, lacking_mounts
from runyard.spec.draft import UNSET, Draft
from runyard.spec.job import Job
from runyard.spec.settings import located
from runyard.spec.template import can_fill, fields_in, words_of
from runyard.spec.values import Tree, as_text, flatten, has_key, leaves

_READS_CONFIG = re.compile(rb"runyard\.config|from runyard import|import runyard as|RUNYARD_CONFIG")
_WHOLE_CONFIG = re.compile(r"\{\*:(?:json|flags)\}|<run:(?:wandb_)?config>")
_SOURCE_SUFFIXES = (".py", ".sh", ".R", ".jl", ".js", ".lua", ".c", ".cc", ".cpp", ".rs", ".go")
_MAX_FILES_SEARCHED = 5000


def templates_of(job: Job) -> list[str]:
    resume = [*job.resume.args, *words_of(job.resume.command)] if job.resume else []
    return [*words_of(job.command), *job.env.values(), *resume]


def gets_whole_config(job: Job) -> bool:
    return any(_WHOLE_CONFIG.search(template) for template in templates_of(job))


def unused_keys(job: Job) -> list[str]:
    if gets_whole_config(job):
        return []
    used = {field.key for field in fields_in(templates_of(job))}
    return [key for key in flatten(job.config) if not any(_overlap(key, other) for other in used)]


def check_typed_keys(job: Job, written_config: Tree, keys: Iterable[str]) -> None:
    """Refuse a key from the command line that would change nothing."""
    used = {field.key for field in fields_in(templates_of(job))}
    for key in keys:
        if key in used:
            continue
        if not has_key(written_config, key):
            if sum(word.partition("=")[0] == f"--{key}" for word in words_of(job.command)) > 1:
                raise UserError(
                    f"--{key} is in several places of the command, so it is not clear which to change. "
                    f"Run the command with them side by side, as in: --{key} A --{key} B"
                )
            known = set(flatten(written_config))
            hint = did_you_mean(key, known) if known else "The command has no settings."
            raise UserError(
                f"'{key}' cannot reach the program: the command does not use it. {hint} "
                f"If the script takes it, add `--{key} VALUE` to the command, or for a fork: -- --{key} VALUE"
            )
        if not (any(_overlap(key, other) for other in used) or gets_whole_config(job) or _reads_config(job)):
            raise UserError(
                f"'{key}' cannot reach the program: put {{{key}}} in the command, "
                "or read it with runyard.config()."
            )


def check_fields(job: Job, draft: Draft) -> None:
    """Braces that name no key are the shell's, unless they are plainly a slip."""
    unused = unused_keys(job)
    arguments = job.command if isinstance(job.command, list) else []
    for field in fields_in(words_of(job.command)):
        if can_fill(field.key, job.config):
            continue
        is_argument = any(re.fullmatch(rf"(\S*=)?{re.escape(field.written)}", word) for word in arguments)
        if is_argument or difflib.get_close_matches(field.key, unused, cutoff=0.75):
            hint = did_you_mean(field.key, flatten(job.config)) if job.config else "Set it under `config:`."
            raise UserError(located(draft.locate("command"), f"{field.written} is not a config key. {hint}"))


def _overlap(key: str, other: str) -> bool:
    return key == other or key.startswith(f"{other}.") or other.startswith(f"{key}.")


def _reads_config(job: Job) -> bool:
    words = words_of(job.command)
    if _READS_CONFIG.search(" ".join(words).encode(errors="replace")):
        return True
    named = [os.path.join(job.directory, part) for word in words for part in word.split()]
    for path in itertools.chain(named, itertools.islice(_sources(job.directory), _MAX_FILES_SEARCHED)):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                if _READS_CONFIG.search(file.read(1 << 20)):
                    return True
    return False


def _sources(directory: str) -> Iterator[str]:
    for parent, folders, files in os.walk(directory):
        if "pyvenv.cfg" in files or "runyard-home.json" in files:
            folders.clear()
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(parent, name) for name in files if name.endswith(_SOURCE_SUFFIXES))


_SIGNS = {
    "vilbert": r"vilbert|\bvqa\b",
    "dalle": r"dall.?e\b|loss_img_weight",
    "optimus": r"dim_target_kl|run_lm_vae",
    "umt": r"mono_dataset|pivo_directions",
    "gpt2": r"gpt.?2",
}


def matching_recipe(job: Job) -> str | None:
    text = as_text([job.description, job.env, job.config, list(job.mounts)])
    return next((name for name, sign in _SIGNS.items() if re.search(sign, text, re.IGNORECASE)), None)


def something_to_run(job: Job, draft: Draft) -> str:
    """The end of a sentence that starts with "`run` needs"."""
    remedy = "set `command:` or `recipe:`" if draft.dialect == "native" else "give a command after `--`"
    name = matching_recipe(job)
    if name is None:
        remedy += "" if draft.dialect == "native" else ", or a recipe with --recipe NAME"
    elif name in recipes.BUILT_IN:
        remedy = f"add --recipe {name}, which matches its settings, or {remedy}"
    else:
        remedy += f". Its settings match --recipe {name}, which this version of runyard does not have"
    return f"something to run, since the file names no program: {remedy}."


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

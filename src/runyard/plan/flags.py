"""Keeps a flag's meaning under an override, where its script does not say how many words the flag takes."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.dialects.python_script import script_of
from runyard.spec.job import Job
from runyard.spec.template import fields_in, words_of
from runyard.spec.values import Tree, as_text, has_key, lookup, plain

_BARE_WORD = re.compile(r"[^-+~={][^={]*")
_TRUTH_WORDS = {"yes", "no", "on", "off", "y", "n", "t", "f", "true", "false", "none", "auto"}


def with_flags_fitted(job: Job, before: Tree, keys: list[str]) -> Job:
    """`job` has the new values of `keys`, and `before` the ones that its command was written with."""
    _refuse_lost_fields(job, before, keys)
    if not isinstance(job.command, list):
        return job
    command = job.command
    for key in keys:
        if has_key(before, key) and has_key(job.config, key):
            command = _fitted(
                command, key, plain(lookup(before, key)), lookup(job.config, key), job.directory
            )
            if lookup(job.config, key) is False:
                command = _switched_off(command, key, job.directory)
    return job.but(command=command)


def switch_field(key: str, opposite: str | None = None) -> str:
    return f"{{{key}:flag,{opposite}}}" if opposite else f"{{{key}:flag}}"


def _switched_off(command: list[str], key: str, directory: str) -> list[str]:
    """A switch that is merely left out keeps its default, which may be true."""
    if (field := switch_field(key)) not in command:
        return command
    script = script_of(command, Path(directory))
    off = switch_field(key, script.opposite(f"--{key}"))
    return [off if word == field and at > script.at else word for at, word in enumerate(command)]


def _refuse_lost_fields(job: Job, before: Tree, keys: list[str]) -> None:
    """A value in place of a whole section would leave `{model.depth}` in the command as text."""
    for key in keys:
        for field in fields_in(words_of(job.command)):
            is_inside = field.key.startswith(f"{key}.") and has_key(before, field.key)
            if is_inside and not has_key(job.spelled_config(), field.key):
                raise UserError(
                    f"{key} cannot be replaced as a whole, since the command uses {field.key}. "
                    f"Set its keys one by one, as in {field.key}=VALUE."
                )


def _as_declared(command: list[str], key: str, directory: str) -> list[str]:
    """For a list, where the command had one value and the script says how it takes several."""
    flag, script = f"--{key}", script_of(command, Path(directory))
    if script.repeats(flag):
        several = [f"{{{key}:each}}"]
    elif script.arity(flag) == "many":
        several = [flag, f"{{{key}:words}}"]
    else:
        return command
    for single in ([f"{flag}={{{key}}}"], [flag, f"{{{key}}}"], [flag, f"{{{key}:words}}"]):
        for at in range(script.at + 1, len(command)):
            if command[at : at + len(single)] == single:
                return [*command[:at], *several, *command[at + len(single) :]]
    return command


def _fitted(command: list[str], key: str, old: Any, new: Any, directory: str) -> list[str]:
    flag, field = f"--{key}", f"{{{key}}}"
    if isinstance(new, list) and not isinstance(old, list):
        command = _as_declared(command, key, directory)
    places = [at for at, pair in enumerate(itertools.pairwise(command)) if pair == (flag, field)]
    if len(places) != 1 or not isinstance(old, str) or new == old or old.startswith(("[", "{")):
        return command
    head, tail = command[: places[0]], command[places[0] + 2 :]
    script = script_of(command, Path(directory))
    if places[0] > script.at and script.arity(flag) == 1:
        return command
    following = list(itertools.takewhile(_BARE_WORD.fullmatch, tail))
    if places[0] < script.at:  # a launcher's flag, which its script follows
        following = []
    if isinstance(new, list):  # so the flag takes several words, and had all that follow it
        return [*head, flag, f"{{{key}:words}}", *tail[len(following) :]]
    if isinstance(new, bool) and old.lower() not in _TRUTH_WORDS:  # so it is a switch, and had no value
        return [*head, f"{{{key}:flag}}", old, *tail]
    is_file = [os.path.exists(os.path.join(directory, word)) for word in (old, *following[:1])]
    if following and is_file != [False, True]:
        kept = ",".join([as_text(new), *following])
        raise UserError(
            f"in `{flag} {old} {' '.join(following)}`, it is not clear whether {following[0]} belongs to "
            f"{flag}. To replace it too, write '{key}=[{as_text(new)}]'. To keep it, write '{key}=[{kept}]'."
        )
    return command

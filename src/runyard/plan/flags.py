"""Keeps a flag's meaning under an override, where its script does not say how many words the flag takes."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.dialects.python_script import script_of
from runyard.spec.job import Job
from runyard.spec.values import Tree, as_text, has_key, lookup, plain

_BARE_WORD = re.compile(r"[^-+~={][^={]*")
_TRUTH_WORDS = {"yes", "no", "on", "off", "y", "n", "t", "f", "true", "false", "none", "auto"}


def with_flags_fitted(job: Job, before: Tree, keys: list[str]) -> Job:
    """`job` has the new values of `keys`, and `before` the ones that its command was written with."""
    if not isinstance(job.command, list):
        return job
    command = job.command
    for key in keys:
        if has_key(before, key) and has_key(job.config, key):
            command = _fitted(
                command, key, plain(lookup(before, key)), lookup(job.config, key), job.directory
            )
    return job.but(command=command)


def _fitted(command: list[str], key: str, old: Any, new: Any, directory: str) -> list[str]:
    flag, field = f"--{key}", f"{{{key}}}"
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

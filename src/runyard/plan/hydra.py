"""Hydra's sweep syntax, and overrides of keys that a Hydra script's command did not have."""

import dataclasses
import math
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.dialects.python_script import script_of
from runyard.spec.draft import Draft
from runyard.spec.job_file import written
from runyard.spec.sweep import MAX_TRIALS
from runyard.spec.values import flatten, has_key, lookup, parse_scalar, plain, without

_CALL = re.compile(r"(range|choice|interval|tag|glob|sort|shuffle)\((.*)\)", re.DOTALL)
_LOG_INTERVAL = re.compile(r"log\s*,\s*(interval\(.*\))")
_OVERRIDE = re.compile(r"[+~]*[\w./@-]*\w=|~\w")
_SHELL_SYNTAX = re.compile(r"[\n;&|<>#`]")


def swept_by_function(key: str, text: str, listed: Callable[[str], Any]) -> Any:
    """A sweep's parameter, from `range(0,3)` and its kin. None for other text."""
    if not (call := _CALL.fullmatch(text)):
        return None
    function, inside = call.groups()
    if function == "choice":
        return listed(re.sub(r",\s+", ",", inside.strip()))
    if function == "tag" and (tagged := _LOG_INTERVAL.fullmatch(inside.strip())):
        return {**swept_by_function(key, tagged[1], listed), "log": True}
    numbers = [plain(parse_scalar(word.strip())) for word in inside.split(",")]
    if all(type(number) in (int, float) and math.isfinite(number) for number in numbers):
        if function == "interval" and len(numbers) == 2:
            return {"low": float(numbers[0]), "high": float(numbers[1])}
        if function == "range" and len(numbers) <= 3:
            return _range(key, text, numbers)
    raise UserError(
        f"{key}={text} cannot be swept. List the values, as in {key}=A,B, or use range(START,STOP,STEP), "
        "choice(A,B), interval(LOW,HIGH) or tag(log,interval(LOW,HIGH))."
    )


def _range(key: str, text: str, numbers: list[Any]) -> list[Any]:
    """Decimals keep 0.3 from becoming 0.30000000000000004."""
    start, stop, step = map(Decimal, map(str, [*([0] if len(numbers) == 1 else []), *numbers, 1][:3]))
    count = math.ceil((stop - start) / step) if step else 0
    if not 0 < count <= MAX_TRIALS:
        raise UserError(f"{key}={text} must have from 1 to {MAX_TRIALS:,} values.")
    kind = float if any(isinstance(number, float) for number in numbers) else int
    return [kind(start + step * at) for at in range(count)]


def is_hydra_job(draft: Draft) -> bool:
    command = draft.data.get("command")
    words = command.split() if isinstance(command, str) else command
    if "recipe" in draft.data or not isinstance(words, list):
        return False
    start = draft.directory / Path(str(draft.data.get("directory") or "")).expanduser()
    return script_of([str(word) for word in words], start).uses_hydra


def with_group(draft: Draft, key: str) -> Draft:
    """Choosing the group `model` must not replace `model.depth`, so that becomes a key of its own."""
    config = written(draft, "config")
    if not isinstance(config, dict) or not has_key(config, key) or not isinstance(lookup(config, key), dict):
        return draft
    if f"{{{key}}}" in str(draft.data.get("command")) or not is_hydra_job(draft):
        return draft
    config = without(config, key) | flatten({key: lookup(config, key)})
    return dataclasses.replace(draft, data={**draft.data, "config": config})


def with_key(draft: Draft, typed: str, key: str) -> Draft:
    """The command gains `key`, with the `+` or `++` that was typed. Hydra itself refuses a misspelt one."""
    config, command = written(draft, "config"), draft.data.get("command")
    word = typed[: len(typed) - len(typed.lstrip("+"))] + f"{key}={{{key}}}"
    is_known = isinstance(config, dict) and has_key(config, key) and f"{{{key}" in str(command)
    if is_known or f"{{{key}}}" in str(command) or not is_hydra_job(draft):
        return draft
    if key.startswith("~"):
        raise UserError(
            f"{key} deletes a key, so it is not a setting. Add '{key}' to the command, "
            f"or for a fork: -- '{key}'"
        )
    if isinstance(command, list):
        command = _with_override(command, word, draft.directory)
    elif isinstance(command, str) and not _SHELL_SYNTAX.search(command.strip()):
        command = f"{command.strip()} {word}"
    return dataclasses.replace(draft, data={**draft.data, "command": command})


def with_words(command: list[str], added: list[str], directory: Path) -> list[str]:
    """They go last, unless they are overrides for a Hydra script."""
    if not all(map(_OVERRIDE.match, added)) or added[0][0] == "-":
        return command + added
    uses_hydra = script_of(command, directory).uses_hydra
    for word in added:
        command = _with_override(command, word, directory) if uses_hydra else [*command, word]
    return command


def _with_override(command: list[Any], word: str, directory: Path) -> list[Any]:
    """Hydra refuses overrides on both sides of a flag such as `--config-name`."""
    words = [str(one) for one in command]
    own = range(script_of(words, directory).at + 1, len(words))
    places = (at + 1 for at in reversed(own) if words[at][:1] != "-" and _OVERRIDE.match(words[at]))
    end = next(places, len(words))
    return [*command[:end], word, *command[end:]]


def without_multirun(draft: Draft) -> Draft | None:
    """None unless the command asks Hydra for a plain sweep, whose trials would all be one run here."""
    command = draft.data.get("command")
    if not isinstance(command, list) or {"-m", "--multirun", "{multirun:flag}"}.isdisjoint(map(str, command)):
        return None
    script = script_of(command, draft.directory)
    own = [word for word in command[script.at + 1 :] if word not in ("-m", "{multirun:flag}")]
    has_plugin = any(re.match(r"\+*(?:hydra[./](?:sweeper|launcher)|hparams_search)", word) for word in own)
    if not script.uses_hydra or has_plugin or own == command[script.at + 1 :]:
        return None
    config = {key: value for key, value in draft.data["config"].items() if key != "multirun"}
    data = {**draft.data, "command": [*command[: script.at + 1], *own], "config": config}
    return dataclasses.replace(draft, data=data)

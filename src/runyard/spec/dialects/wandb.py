"""Weights & Biases sweeps, run without the service."""

import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.dialects.section import (
    Reading,
    Section,
    as_python_reads,
    holds_text,
    numeric,
    stem_of,
    to_number,
)
from runyard.spec.draft import Draft
from runyard.spec.secrets import is_secret_variable, marker
from runyard.spec.template import escape, run_field
from runyard.spec.values import Tree, as_text, plain
from runyard.spec.yaml_tree import LinedDict, LinedList

_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_PREFIXES = {"args": "--", "args_no_hyphens": "", "args_append_hydra": "+", "args_override_hydra": "++"}
_BOUNDED = ("uniform", "log_uniform", "log_uniform_values")
_ROUNDABLE = (*_BOUNDED, "normal", "log_normal", "beta")
_DISTRIBUTIONS = (
    *("constant", "categorical", "categorical_w_probabilities", "int_uniform"),
    *("inv_log_uniform", "inv_log_uniform_values"),
    *_ROUNDABLE,
    *(f"q_{name}" for name in _ROUNDABLE),
)


@dataclass(frozen=True)
class _Leaf:
    path: tuple[str, ...]  # config keys, from the outermost group
    place: str
    value: Any = None
    swept: Any = None  # in the native form


def read(tree: LinedDict, path: Path, command: Sequence[str] = ()) -> list[Draft]:
    """`command` takes the place of the file's, and gets the arguments unless it has a macro for them."""
    reading = Reading(path, "wandb")
    top = Section(tree, reading)
    if (method := top.one_of("method", ("grid", "random", "bayes", "custom"))) is None:
        raise top.error("method", "is required in a W&B sweep: grid, random or bayes.")
    if not (parameters := top.section("parameters")):
        raise top.error("parameters", "is empty, so there is nothing to sweep.")
    top.no_effect("project", "entity", "controller", "job", "image_uri", "scheduler", "launch", "apiVersion")
    leaves = list(_leaves(parameters, (), is_grid=method == "grid"))
    config = _config(leaves)
    name = top.text("name") or stem_of(path)
    data: Tree = {
        "description": top.text("description"),
        "command": _command(top, list(command), leaves, config),
        "directory": _directory(top),
        "config": config,
        "sweep": _sweep(top, method, leaves),
        "env": {"WANDB_SWEEP_PARAM_PATH": run_field("wandb_config"), "WANDB_MODE": "offline"},
    }
    if "WANDB_MODE" in os.environ:
        del data["env"]["WANDB_MODE"]
    places = {"": str(path), "command": top.place("command"), "sweep": top.place("method")}
    for leaf in leaves:
        places[f"{'config' if leaf.swept is None else 'sweep.parameters'}.{'.'.join(leaf.path)}"] = leaf.place
    return reading.finish([reading.draft(data, name, places)])


def _key(name: str) -> str:
    """A name such as Hydra's `+model@a` as a key that a template can refer to."""
    return re.sub(r"[^\w./-]", "_", name.lstrip("+~-./")) or "_"


def _leaves(group: Section, outer: tuple[str, ...], is_grid: bool) -> Iterator[_Leaf]:
    keys: dict[str, str] = {}
    for name in group.tree:
        if (other := keys.setdefault(_key(name), name)) != name:
            raise group.error(name, f"and {other} would be the same setting; rename one.")
        if not isinstance(group.raw(name), dict) or not group.raw(name):
            raise group.error(name, "needs `value:`, `values:`, or `min:` and `max:` under it.")
        parameter, path = group.section(name), (*outer, _key(name))
        if "parameters" in parameter.tree:
            if not (inner := parameter.section("parameters")):
                raise parameter.error("parameters", "is empty.")
            yield from _leaves(inner, path, is_grid)
        elif (kind := _kind(parameter)) == "constant":
            yield _Leaf(path, parameter.place(), value=_read(parameter, [parameter.raw("value")])[0])
        else:
            yield _Leaf(path, parameter.place(), swept=_swept(parameter, kind, is_grid))


def _read(parameter: Section, written: list[Any]) -> list[Any]:
    """Numbers that were written as text are numbers in the config, and the same text on the command line."""
    values = [as_python_reads(value) for value in written]
    numbers = [numeric(value) for value in values]
    if holds_text(parameter.label("")) or any(isinstance(number, str) for number in numbers):
        return values
    if any(isinstance(value, str) and "e" not in value.lower() for value in values):
        note = f"the quoted numbers of {parameter.label('')} are numbers in the config."
        parameter.reading.notes.append(f"{parameter.place()}: {note}")
    return numbers


def _kind(parameter: Section) -> str:
    keys = parameter.tree.keys()
    if kind := parameter.one_of("distribution", _DISTRIBUTIONS):
        if kind == "constant" and "value" not in keys:
            raise parameter.error("value", "is required.")
        return kind
    if {"value", "values"} <= keys:
        raise parameter.error("", "has both `value` and `values`; keep one.")
    if "value" in keys or "values" in keys:
        return "constant" if "value" in keys else "categorical"
    if not {"min", "max"} <= keys:
        raise parameter.error("", "needs `value:`, `values:`, `min:` and `max:`, or a `distribution:`.")
    is_whole = all(type(plain(numeric(parameter.raw(key)))) is int for key in ("min", "max"))
    return "int_uniform" if is_whole else "uniform"


def _swept(parameter: Section, kind: str, is_grid: bool) -> Any:
    if kind.startswith("categorical"):
        return _choice(parameter, is_grid)
    if is_grid and kind not in ("int_uniform", "q_uniform"):
        raise parameter.error(
            "", f"is {kind}, which a grid cannot list; give `values`, or use method: random."
        )
    base = kind.removeprefix("q_")
    q = _given(parameter, "q", 1) if base != kind else None
    if q is not None and q <= 0:
        raise parameter.error("q", "must be positive.")
    step = {} if q is None else {"step": q}
    if base in ("normal", "log_normal"):
        shape = {"mean": _given(parameter, "mu", 0), "deviation": _given(parameter, "sigma", 1)}
        return shape | step | ({"log": True} if base == "log_normal" else {})
    if base == "beta":
        return {"alpha": _given(parameter, "a", 1), "beta": _given(parameter, "b", 1)} | step
    low, high = _given(parameter, "min"), _given(parameter, "max")
    if low >= high:
        raise parameter.error("min", f"({low}) must be below max ({high}).")
    if kind == "int_uniform":
        if low % 1 or high % 1:
            raise parameter.error("", "is int_uniform, so min and max must be whole numbers.")
        return {"low": int(low), "high": int(high)}
    if is_grid and q is not None:  # steps from min that stop short of max
        steps = math.ceil(min((high - low) / q, 1e19) - 1e-9) - 1
        return {"low": low, "high": low + steps * q, "step": q} if steps > 0 else [low]
    if base in ("log_uniform", "inv_log_uniform"):
        if max(abs(low), abs(high)) > 700:
            raise parameter.error(
                "", f"is {kind}, whose bounds are exponents; for plain ones use {kind}_values."
            )
        if 0 < low < high <= 1:
            note = f"{kind} takes exponents, so the values lie near 1; {kind}_values takes plain bounds."
            parameter.reading.notes.append(f"{parameter.place()}: {note}")
        low, high = (
            (math.exp(low), math.exp(high)) if base == "log_uniform" else (math.exp(-high), math.exp(-low))
        )
    shape = {"low": float(low), "high": float(high)} | ({"log": True} if "log" in base else {})
    return shape | ({} if q is None else {"round": q})


def _given(parameter: Section, key: str, default: float | None = None) -> float:
    number = parameter.number(key)
    if (number := default if number is None else number) is None:
        raise parameter.error(key, "is required.")
    return number


def _choice(parameter: Section, is_grid: bool) -> Any:
    if not isinstance(values := parameter.raw("values"), list) or not values:
        raise parameter.error("values", "should be a list with at least one value.")
    values = _read(parameter, values)
    if not (written := parameter.words("probabilities")):
        return values
    if is_grid:
        raise parameter.error("probabilities", "cannot be used in a grid; use method: random.")
    try:
        weights = [to_number(text) for text in written]
    except ValueError as error:
        raise parameter.error("probabilities", f"is wrong: {error}.") from None
    if len(weights) != len(values) or not math.isclose(sum(weights), 1, abs_tol=1e-3):
        raise parameter.error("probabilities", "needs one number for each value, and they must add up to 1.")
    return {"values": values, "weights": weights}


def _config(leaves: list[_Leaf]) -> Tree:
    """A swept key is there too, without a value: that keeps the order, and keeps `net.lr` one name."""
    config: Tree = {}
    for leaf in leaves:
        holder = config
        for group in leaf.path[:-1]:
            holder = holder.setdefault(group, {})
        holder[leaf.path[-1]] = leaf.value
    return config


def _sweep(top: Section, method: str, leaves: list[_Leaf]) -> Tree | None:
    swept = {".".join(leaf.path): leaf.swept for leaf in leaves if leaf.swept is not None}
    metric = top.section("metric")
    metric.no_effect("impute", "impute_while_running")
    sweep = {
        "method": method,
        "parameters": swept or {".".join(leaves[0].path): [leaves[0].value]},
        "metric": metric.text("name"),
        "goal": metric.one_of("goal", ("minimize", "maximize")) or (metric.text("name") and "minimize"),
        "target": metric.number("target"),
        "max_trials": top.whole("run_cap", 1),
        "early_stop": _hyperband(top.section("early_terminate")),
    }
    if sweep["metric"] is None and (method == "bayes" or sweep["early_stop"] or sweep["target"] is not None):
        raise metric.error("name", "is required by method: bayes, by early_terminate and by a target.")
    if method == "grid" and sweep["max_trials"]:
        sweep["keep"] = "first"
    return {key: value for key, value in sweep.items() if value is not None}


def _hyperband(section: Section) -> Tree | None:
    if not section:
        return None
    if section.one_of("type", ("hyperband",)) is None:
        raise section.error("type", "is required: hyperband.")
    section.no_effect("strict")
    first, last, checks = section.whole("min_iter", 1), section.whole("max_iter", 1), section.whole("s", 1)
    if (eta := _given(section, "eta", 3)) <= 1:
        raise section.error("eta", "must be above 1.")
    stop: Tree = {"factor": eta, "unit": "report"} | ({"max_step": last} if last else {})
    if last and checks:
        if first:
            section.no_effect("min_iter")
        if not (checks := min(checks, math.floor(math.log(last, eta) + 1e-9))):
            raise section.error("max_iter", "is below eta, which leaves no step to check at.")
        return {"min_step": last / eta**checks, **stop}
    if not first:
        raise section.error("", "needs min_iter, or max_iter and s.")
    section.no_effect("s")
    return {"min_step": first, **stop}


def _command(top: Section, given: list[str], leaves: list[_Leaf], config: Tree) -> list[str] | None:
    program = top.text("program")
    if isinstance(top.raw("command"), str):
        raise top.error("command", "should be a list with one word in each entry.")
    items = top.words("command") or (_DEFAULT_COMMAND if program else [])
    if given:
        items = given if any(word.startswith("${args") for word in given) else [*given, "${args}"]
    if not items:
        return None
    if program is None and "${program}" in items:
        raise top.error("command", "uses ${program}, and the file has no `program:`.")
    fixed = {"${env}": "/usr/bin/env", "${interpreter}": _interpreter(), "${program}": program or ""}
    command: list[str] = []
    for item in items:
        if item in fixed or not (macro := re.fullmatch(r"\$\{(\w+)\}", item)):
            word = re.sub(
                r"\$\{envvar:(\w*)\}", lambda match: _variable(match[1], top), fixed.get(item, item)
            )
            command.append(word if given else escape(word, config))
        else:
            command += _arguments(macro[1], top, leaves)
    if command and re.search(r"\s", command[0]) and isinstance(top.raw("command"), LinedList) and not given:
        top.reading.notes.append(f"{top.place('command')}: '{command[0]}' is one word; no shell splits it.")
    return command or None


def _interpreter() -> str:
    return "python3" if shutil.which("python3") and not shutil.which("python") else "python"


def _arguments(macro: str, top: Section, leaves: list[_Leaf]) -> list[str]:
    keys = {name: _key(name) for name in top.tree["parameters"]}
    if macro in _PREFIXES:
        return [f"{_PREFIXES[macro]}{name}={{{key}:python}}" for name, key in keys.items()]
    if macro == "args_no_equals":
        return [word for name, key in keys.items() for word in (f"--{name}", f"{{{key}:python}}")]
    if macro == "args_no_boolean_flags":
        switches = {leaf.path for leaf in leaves if any(isinstance(value, bool) for value in _values(leaf))}
        if odd := next((name for name, key in keys.items() if name != key and (key,) in switches), None):
            raise UserError(f"{top.place('parameters')}: '{odd}' cannot be the name of a switch.")
        return [
            f"{{{key}:flag}}" if (key,) in switches else f"--{name}={{{key}:python}}"
            for name, key in keys.items()
        ]
    if macro in ("args_json", "args_json_file"):
        return ["{*:json}" if macro == "args_json" else run_field("config")]
    top.reading.notes.append(
        f"{top.place('command')}: ${{{macro}}} is not a W&B macro, so it is replaced by empty text."
    )
    return []


def _values(leaf: _Leaf) -> list[Any]:
    if leaf.swept is None:
        return [leaf.value]
    return leaf.swept if isinstance(leaf.swept, list) else leaf.swept.get("values", [])


def _variable(name: str, top: Section) -> str:
    if name not in os.environ:
        note = f"{name} is not set, so ${{envvar:{name}}} gives the text {name}, as W&B's agent does."
        top.reading.notes.append(f"{top.place('command')}: {note}")
        return name
    return marker(name) if is_secret_variable(name) else os.environ[name]


def _directory(top: Section) -> str | None:
    """An agent starts the program in its own folder, which is often not the sweep file's."""
    words = [as_text(top.tree.get("program")), *top.words("command")]
    script = next((word for word in words if word.endswith((".py", ".sh"))), None)
    if script is None or os.path.exists(top.reading.folder / script) or not os.path.exists(script):
        return None
    top.reading.notes.append(
        f"{script} is not beside the sweep file, so the command starts in the current folder."
    )
    return os.getcwd()

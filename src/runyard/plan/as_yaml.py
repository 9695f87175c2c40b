"""`plan --as-yaml`: a plan as the native job file that plans to the same jobs, from any folder."""

import os
import re
from typing import Any

from runyard.base.places import absolute
from runyard.plan.planner import Group, Plan
from runyard.plan.recipe_config import nested, set_setting
from runyard.spec.job import Job
from runyard.spec.job_file import JobFile, draft_of, written
from runyard.spec.sweep import Choice
from runyard.spec.template import escape, keep_braces
from runyard.spec.values import Tree, as_text, assign, flatten, has_key, lookup
from runyard.spec.yaml_writer import dump_yaml

_RESOLVED = ("directory", "mounts")


def native_yaml(plan: Plan) -> str:
    jobs = [job for group in plan.groups for job in _jobs_of(group)]
    remarks = [f"`run` still needs {item}" for item in plan.missing]
    if any(group.is_sweep and group.blueprint.draft.original for group in plan.groups):
        remarks.append("The sweep was over the original program's settings, so its trials are listed.")
    shared = _shared(jobs)
    tree = shared if len(jobs) == 1 else {**shared, "jobs": [_own(job, shared) for job in jobs]}
    return "".join(f"# {ascii(remark)[1:-1]}\n" for remark in remarks) + dump_yaml(tree)


def _jobs_of(group: Group) -> list[Tree]:
    blueprint, first = group.blueprint, group.jobs[0]
    if blueprint.draft.original is not None:
        return [_in_order(_as_planned(job)) for job in group.jobs]
    data = {
        **blueprint.draft.data,
        **{key: value for key, value in _as_planned(first).items() if key in _RESOLVED},
    }
    files = {name: absolute(name, blueprint.draft.directory) for name in first.needs}
    data["needs"] = [path if os.path.isfile(path) else name for name, path in files.items()]
    data["config"] = _config(group)
    data["sweep"] = _sweep(group)
    known = {**first.config, **dict.fromkeys(blueprint.parameters)}
    data["name"] = keep_braces(first.name_template or escape(first.name, known), known)
    if isinstance(first.command, list):
        lone = re.compile(r"(?:\S*=)?\{[^{}]*\}")
        data["command"] = [
            keep_braces(word, known) if lone.fullmatch(word) else word for word in first.command
        ]
    return [_in_order(data)]


def _as_planned(job: Job) -> Tree:
    return {**draft_of(job).data, "directory": job.directory, "name": escape(job.name, job.config)}


def _config(group: Group) -> Tree:
    """What was written and typed, with paths as the planner resolved them."""
    blueprint, first = group.blueprint, group.jobs[0]
    config, planned = written(blueprint.draft, "config"), first.spelled_config()
    if first.recipe is None:
        for override in blueprint.overrides:
            config = assign(config, override.key, lookup(planned, override.key))
        return _without_blanks(config, set(blueprint.parameters))
    config = nested(config)
    for override in blueprint.overrides:
        config = set_setting(config, override.key, override.value)
    for key in flatten(config):
        if key not in blueprint.parameters and has_key(planned, key) and _is_path(lookup(planned, key)):
            config = assign(config, key, lookup(planned, key))
    return config


def _without_blanks(config: Tree, swept: set[str]) -> Tree:
    """A swept key needs a place in `config` only to keep a dotted name whole, or the keys in order."""
    needs_places = any("." in key for key in swept) or any(value is not None for value in config.values())
    return config if needs_places else {key: value for key, value in config.items() if key not in swept}


def _sweep(group: Group) -> Tree | None:
    blueprint, first = group.blueprint, group.jobs[0]
    if not blueprint.parameters:
        return None
    parameters: Tree = {}
    for key, parameter in blueprint.parameters.items():
        if not isinstance(parameter, Choice):
            parameters[key] = parameter.model_dump(exclude_defaults=True)
            continue
        values = parameter.values
        pairs = zip(group.trials, group.jobs, strict=True)
        moved = {
            as_text(trial[key]): lookup(job.config, key)
            for trial, job in pairs
            if has_key(job.config, key) and _is_path(lookup(job.config, key))
        }
        if moved:
            base = blueprint.base_of(key)
            untried = {
                text: absolute(text, base) for text in values if first.recipe and isinstance(text, str)
            }
            values = [(untried | moved).get(as_text(value), value) for value in values]
        parameters[key] = {"values": values, "weights": parameter.weights} if parameter.weights else values
    return {**written(blueprint.draft, "sweep"), "parameters": parameters}


def _is_path(value: Any) -> bool:
    """Whether it is an absolute path, or a list that holds one."""
    return (
        any(map(_is_path, value))
        if isinstance(value, list)
        else isinstance(value, str) and os.path.isabs(value)
    )


def _in_order(data: Tree) -> Tree:
    """`command: null` stays where there is nothing else to run, since it says that this is known."""
    kept = {key: data[key] for key in JobFile.model_fields if data.get(key) not in (None, {}, [], "")}
    return kept if kept.keys() & {"command", "recipe"} else {**kept, "command": None}


def _shared(trees: list[Tree]) -> Tree:
    shared = {}
    for key, value in trees[0].items():
        if all(key in tree for tree in trees):
            values = [tree[key] for tree in trees]
            if all(repr(other) == repr(value) for other in values):  # 1, 1.0 and true are all equal
                shared[key] = value
            elif key not in ("sweep", "mounts") and all(isinstance(other, dict) for other in values):
                shared |= {key: inner} if (inner := _shared(values)) else {}
    return shared


def _own(tree: Tree, shared: Tree) -> Tree:
    own = {}
    for key, value in tree.items():
        if key not in shared:
            own[key] = value
        elif isinstance(value, dict) and (inner := _own(value, shared[key])):
            own[key] = inner
    return own

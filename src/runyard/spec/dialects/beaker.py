"""Beaker's experiment specs: v1, v2-alpha and v2."""

import graphlib
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from runyard.base.errors import UserError, did_you_mean
from runyard.base.units import parse_duration, parse_size
from runyard.spec.dialects.go_template import HIDDEN
from runyard.spec.dialects.section import Reading, Section, stem_of, texts_in
from runyard.spec.draft import UNSET, Draft
from runyard.spec.secrets import is_secret_variable, marker
from runyard.spec.template import run_field
from runyard.spec.values import Tree, plain
from runyard.spec.yaml_tree import LinedDict

_SOURCES = ("beaker", "hostPath", "weka", "result", "secret", "url")
_STARTS_A_PROGRAM = re.compile(r"(?:.*/)?(?:python[\d.]*|(?:ba)?sh|torchrun|accelerate|deepspeed|uv|Rscript)")
_IN_A_REPLICA = {
    "BEAKER_REPLICA_RANK": "node_rank",
    "BEAKER_REPLICA_COUNT": "nodes",
    "BEAKER_LEADER_REPLICA_HOSTNAME": "leader",
}


def read(
    tree: LinedDict, path: Path, entry_point: Sequence[str] = (), for_recipe: bool = False
) -> list[Draft]:
    """`entry_point` stands in for the image's, in the tasks that have no command."""
    reader = _Reader(path, list(entry_point), for_recipe)
    top = Section(tree, reader.reading)
    version = top.one_of("version", ("v1", "v2-alpha", "v2"))
    shared = {
        "description": top.text("description"),
        "retries": top.section("retry").whole("allowedTaskRetries"),
    }
    top.no_effect("budget", "groups", "workspace")
    if not (tasks := top.sections("tasks")):
        raise top.error("tasks", "is empty, so the file holds no job.")
    drafts = []
    for number, task in enumerate(tasks, start=1):
        name = task.text("name") or stem_of(path) + (f"-{number}" if len(tasks) > 1 else "")
        drafts.append(reader.draft(task, name, version, shared))
    if entry_point and not reader.used_entry_point:
        raise UserError(f"every task of {path} has a command, so the one after `--` would not be used.")
    names = {name for text in texts_in(tree) for kind, name in HIDDEN.findall(text) if kind == "Env"}
    if idle := sorted(
        name for name in names - os.environ.keys() if _written(name) not in reader.reading.unset
    ):
        reader.reading.notes.append(
            f"These variables are not set, but only keys without effect use them: {', '.join(idle)}."
        )
    return reader.reading.finish(_in_order(drafts))


class _Reader:
    def __init__(self, path: Path, entry_point: list[str], for_recipe: bool) -> None:
        self.reading = Reading(path, "beaker", self._fill)
        self.used_entry_point = False
        self._entry_point, self._for_recipe = entry_point, for_recipe
        self._parameters: Tree = {}

    def draft(self, task: Section, name: str, version: str | None, shared: Tree) -> Draft:
        self._parameters = {}
        is_v1 = "spec" in task.tree if version is None else version == "v1"
        if is_v1 != ("spec" in task.tree):
            problem = "is required in version v1." if is_v1 else f"belongs to version v1, not {version}."
            raise task.error("spec", problem)
        data = self._v1(task) if is_v1 else self._v2(task)
        data["mounts"] = dict(sorted(data["mounts"].items()))
        if data["command"]:
            data["env"].setdefault("BEAKER_ASSIGNED_GPU_COUNT", run_field("gpus"))
        data["description"] = data.get("description") or shared["description"]
        data |= {"retries": shared["retries"], "config": self._parameters}
        places = {key: task.place(key) for key in ("", "name", "command", "resources")}
        return self.reading.draft(data, name, places | {"env": task.place("envVars")})

    def _v2(self, task: Section) -> Tree:
        image, resources = task.section("image"), task.section("resources")
        task.no_effect(
            "context", "constraints", "leaderSelection", "hostNetworking", "synchronizedStartTimeout"
        )
        task.no_effect("propagateFailure", "propagatePreemption")
        resources.no_effect("sharedMemory")
        images = [name for name in (image.text("beaker"), image.text("docker")) if name]
        if len(images) > 1:
            raise image.error("", "takes one of `beaker` and `docker`, not both.")
        mounts: Tree = {}
        for dataset in task.sections("datasets"):
            if (path := self._path(dataset, "mountPath")) in mounts:
                raise dataset.error("mountPath", f"{path} is mounted twice.")
            mounts[path] = _dataset(dataset)
        self._add_output(mounts, task.section("result"), "path")
        env, replicas = self._variables(task), task.whole("replicas", 1)
        if replicas is not None:
            env = {name: run_field(fact) for name, fact in _IN_A_REPLICA.items()} | env
        command, arguments = _argv(task, "command"), _argv(task, "arguments")
        is_whole = bool(arguments and _STARTS_A_PROGRAM.fullmatch(arguments[0]))
        return {
            "image": next(iter(images), None),
            "command": command + arguments if command else self._without_command(task, arguments, is_whole),
            "env": env,
            "mounts": mounts,
            "needs": list(dict.fromkeys(mount["result"] for mount in mounts.values() if "result" in mount)),
            "resources": _resources(resources, nodes=replicas, time=_timeout(task)),
        }

    def _v1(self, task: Section) -> Tree:
        spec = task.section("spec")
        requirements = spec.section("requirements")
        task.no_effect("cluster")
        requirements.no_effect("gpuType", "preemptible")
        mounts: Tree = {}
        for dataset in spec.sections("datasetMounts"):
            mount = {"dataset": dataset.required("datasetId"), **_subpath(dataset)}
            mounts[self._path(dataset, "containerPath")] = mount
        needs = []
        for parent in task.sections("dependsOn"):
            needs.append(parent.required("parentName"))
            if parent.text("containerPath"):
                mounts[self._path(parent, "containerPath")] = {"result": needs[-1]}
        self._add_output(mounts, spec, "resultPath")
        arguments = _argv(spec, "args")
        is_whole = bool(arguments) and not arguments[0].startswith("-")
        return {
            "description": spec.text("description") or spec.text("desc"),
            "image": next(
                filter(None, [spec.text(key) for key in ("image", "dockerImage", "blueprint")]), None
            ),
            "command": self._without_command(task, arguments, is_whole),
            "env": spec.variables("env"),
            "mounts": mounts,
            "needs": list(dict.fromkeys(needs)),
            "resources": _resources(requirements),
        }

    def _without_command(self, task: Section, arguments: list[str], is_whole: bool) -> list[str] | None:
        """What runs is then up to the image's ENTRYPOINT, which the file does not hold."""
        if self._entry_point:
            self.used_entry_point = True
            return self._entry_point + arguments
        if self._for_recipe:
            return arguments or None
        if is_whole:
            note = "the arguments are run as the whole command, as in an image that has no ENTRYPOINT."
            self.reading.notes.append(f"{task.place()}: {note}")
            return arguments
        if arguments:
            note = f"the arguments ({' '.join(arguments)}) are added to the command that you give after `--`."
            self.reading.notes.append(f"{task.place()}: {note}")
        return None

    def _variables(self, task: Section) -> dict[str, str]:
        if isinstance(task.raw("envVars"), dict):
            return task.variables("envVars")
        env = {}
        for entry in task.sections("envVars"):
            name, value, secret = entry.required("name"), entry.text("value"), entry.text("secret")
            if value and secret:
                raise entry.error("", f"gives {name} both a value and a secret; keep one.")
            if name in env:
                self.reading.notes.append(f"{entry.place()}: {name} is set twice; the last one counts.")
            env[name] = marker(_secret_variable(secret)) if secret else value or ""
        return env

    def _path(self, section: Section, key: str) -> str:
        path = section.required(key)
        if not path.startswith("/") and not self.reading.lacks_variable(path):
            raise section.error(key, f"should be an absolute path, not '{path}'.")
        return posixpath.normpath("/" + path.lstrip("/"))

    def _add_output(self, mounts: Tree, section: Section, key: str) -> None:
        if section.text(key):
            if (path := self._path(section, key)) in mounts:
                raise section.error(key, f"{path} is also where a dataset is mounted.")
            mounts[path] = {"output": True}

    def _fill(self, text: str, place: str) -> str:
        def filled(match: re.Match[str]) -> str:
            kind, name = match.groups()
            if kind == "Parameter":
                self._parameters[name] = UNSET
                return f"{{{name}}}"
            if is_secret_variable(name):
                return marker(name)
            if name not in os.environ:
                self.reading.unset.setdefault(_written(name), f"the variable {name}, which {place} uses.")
            return os.environ.get(name, _written(name))

        return HIDDEN.sub(filled, text)


def _written(name: str) -> str:
    return f"{{{{.Env.{name}}}}}"


def _argv(section: Section, key: str) -> list[str]:
    if isinstance(value := section.raw(key), str) and len(value.split()) > 1:
        raise section.error(key, "should be a list of words. For a shell line, write [sh, -c, 'LINE'].")
    return section.words(key)


def _secret_variable(secret: str) -> str:
    """A secret may be named `hf-token`, which no shell can export; `HF_TOKEN` then stands for it."""
    if secret in os.environ and re.fullmatch(r"[\w.-]+", secret):
        return secret
    exportable = re.sub(r"\W", "_", secret).upper()
    return secret if secret.isidentifier() and exportable not in os.environ else exportable


def _dataset(dataset: Section) -> Tree:
    source = dataset.section("source")
    given = {kind: name for kind in _SOURCES if (name := source.text(kind))}
    if len(given) != 1:
        raise dataset.error("source", f"takes exactly one of {', '.join(_SOURCES)}.")
    [(kind, name)] = given.items()
    mounts: dict[str, Tree] = {
        "hostPath": {"source": name, "writable": True},
        "weka": {"dataset": name, "writable": True},
        "result": {"result": name},
        "secret": {"secret": _secret_variable(name)},
    }
    return mounts.get(kind, {"dataset": name}) | _subpath(dataset)


def _subpath(dataset: Section) -> Tree:
    subpath = (dataset.text("subPath") or "").strip("/")
    return {"subpath": subpath} if subpath else {}


def _resources(section: Section, nodes: int | None = None, time: float | None = None) -> Tree:
    resources = {
        "nodes": nodes,
        "gpus": section.whole("gpuCount") or 0,
        "cpus": section.number("cpuCount") or section.number("cpu") or None,
        "memory": section.parsed("memory", parse_size) or None,
        "time": time,
    }
    return {key: value for key, value in resources.items() if value is not None}


def _timeout(task: Section) -> float | None:
    seconds = task.parsed("timeout", parse_duration)
    if not seconds or type(number := plain(task.raw("timeout"))) is not int:
        return seconds or None
    if number < 1e9:
        raise task.error("timeout", f"is in nanoseconds when it has no unit; for seconds, write {number}s.")
    return number / 1e9


def _in_order(drafts: list[Draft]) -> list[Draft]:
    """Each task after those that it needs, and otherwise as they were written."""
    named: dict[str, Draft] = {}
    for draft in drafts:
        if named.setdefault(draft.default_name, draft) is not draft:
            raise UserError(f"{draft.locate('name')}: two tasks are named '{draft.default_name}'.")
    needs = {name: draft.data.get("needs", []) for name, draft in named.items()}
    for name, parents in needs.items():
        if absent := next((parent for parent in parents if parent not in named), None):
            problem = f"{name} needs the task '{absent}', which is not in the file."
            raise UserError(f"{named[name].locate('')}: {problem} {did_you_mean(absent, named)}")
    try:
        sorted_names = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise UserError(
            f"{named[cycle[0]].locate('')}: tasks wait for each other: {' → '.join(cycle)}."
        ) from None
    positions = {name: at for at, name in enumerate(named)}
    for name in sorted_names:
        positions[name] = max([positions[name], *(positions[parent] for parent in needs[name])])
    return [named[name] for name in sorted(sorted_names, key=positions.__getitem__)]

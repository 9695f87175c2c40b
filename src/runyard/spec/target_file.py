"""`runyard.yaml`: the named targets of a project and of its user."""

import os
import re
import shlex
import stat
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from runyard.base.errors import UserError, did_you_mean
from runyard.base.places import absolute
from runyard.base.units import parse_size
from runyard.spec.job_file import Duration, Several
from runyard.spec.pasted import read_text
from runyard.spec.secrets import Secrets
from runyard.spec.settings import Settings, located, validate
from runyard.spec.target import BackendName, Runtime, SshSettings, Target, in_sections
from runyard.spec.values import as_text
from runyard.spec.yaml_tree import LinedDict, load_yaml, places_of

FILE_NAME = "runyard.yaml"
_BACKENDS = get_args(BackendName)


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"{text!r} is not one line of text")
    return text


def _ssh_words(text: str) -> str:
    shlex.split(text)  # refuses an open quote
    return text


Line = Annotated[str, AfterValidator(_one_line)]
Memory = Annotated[int, BeforeValidator(lambda size: parse_size(str(size)))]


class TargetSettings(Settings):
    """The types of the settings, without `Target`'s sections. It has the defaults."""

    backend: BackendName | None = None
    mounts: dict[str, Line] | None = None
    container: Runtime | None = None
    container_options: Annotated[list[Line] | None, Several] = None
    python: Line | None = None
    setup: Annotated[list[str] | None, Several] = None
    gpu_type: Line | None = None
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    sbatch: Annotated[list[Line] | None, Several] = None
    cpus: PositiveInt | None = None
    memory: Memory | None = None
    time: Duration | None = None
    save_time: Annotated[Duration, Field(le=65535)] | None = None  # the most that sbatch takes
    runs_per_job: PositiveInt | None = None
    runs_at_once: PositiveInt | None = None
    poll_interval: Duration | None = None
    address: Line | None = None
    autoscaling: bool | None = None
    ray_resources: dict[str, Annotated[float, Field(gt=0)]] | None = None
    ssh: Annotated[Line, AfterValidator(_ssh_words)] | None = None
    folder: Line | None = None
    paths: dict[str, Line] | None = None
    send_env: Annotated[list[Line] | None, Several] = None
    max_upload: Memory | None = None
    sync_interval: Duration | None = None


def find_target(name: str, near: Path | None = None, recorded: Target | None = None) -> Target:
    """The project's settings win over the user's, key by key. `recorded` serves if no file has the name."""
    known: dict[str, dict[str, Any]] = {}
    folders: dict[str, Path] = {}  # of the file that gave each of this target's settings
    places: dict[str, str] = {}
    for path in settings_files(near):
        for found, settings, where in _read(path):
            known[found] = {**known.get(found, {}), **settings}
            if found == name:
                places |= where
                folders |= dict.fromkeys(settings, path.parent)
    if name not in known and name not in _BACKENDS:
        if recorded is not None:
            return recorded
        hint = did_you_mean(name, {*known, *_BACKENDS})
        raise UserError(f"there is no target '{name}'. {hint} Targets are named in {FILE_NAME}.")
    settings = {**({"backend": name} if name in _BACKENDS else {}), **known.get(name, {})}
    if "backend" not in settings:
        raise UserError(located(places[""], f"the target {name} needs a backend: {', '.join(_BACKENDS)}."))
    if "/" in settings.get("python", "") and "ssh" not in settings:
        settings["python"] = absolute(settings["python"], folders["python"])
    target = msgspec.convert(in_sections({"name": name, **settings}), Target)
    for key, value in settings.items():
        if problem := _problem(target, key, value):
            raise UserError(located(places.get(key, ""), f"{problem}."))
    return target


def settings_files(near: Path | None) -> list[Path]:
    """The user's, then the project's."""
    return list(filter(None, (_user_file(), _project_file(near))))


def default_notify(near: Path | None) -> Any:
    """`notify:` for the jobs that have none."""
    trees = [load_yaml(read_text(path).text, str(path)) for path in settings_files(near)]
    found = [tree["notify"] for tree in trees if isinstance(tree, dict) and "notify" in tree]
    return found[-1] if found else None


def _problem(target: Target, key: str, value: Any) -> str | None:
    if not target.takes(key, value):
        if key in SshSettings.__struct_fields__:
            return f"{key} has no meaning without `ssh:`"
        return f"{key}: {as_text(value)} has no meaning on the {target.backend} backend"
    if key == "memory" and value < 2**20:
        return f"memory: {value} needs a unit, as in 16G"
    if key == "paths" and (odd := [far for far in value.values() if not far.startswith(("/", "~/"))]):
        return f"paths: '{odd[0]}' is on the other machine, so it must start with / or ~/"
    if key == "runs_at_once" and value > target.slurm.runs_per_job:
        return f"runs_at_once is more than runs_per_job, which is {target.slurm.runs_per_job}"
    if key == "sbatch" and (odd := [line for line in value if not line.startswith("-")]):
        return f"each entry of sbatch must be an option, such as --exclusive, not '{odd[0]}'"
    secrets = Secrets()
    if secrets.conceal(value) != value:
        return (
            f"{key} seems to hold the secret {next(iter(secrets.values))}, and targets are recorded. "
            "Set it in your environment, which jobs inherit"
        )
    return None


def _user_file() -> Path | None:
    path = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "runyard", FILE_NAME)
    return path if os.path.isfile(path) else None


def _project_file(near: Path | None) -> Path | None:
    """The nearest upward. One in a folder such as /tmp could be anybody's, and it names commands to run."""
    for start in filter(None, (near and near.absolute(), Path.cwd())):
        for folder in (start, *start.parents):
            if os.path.isfile(path := folder / FILE_NAME) and (
                not folder.stat().st_mode & stat.S_IWOTH or path.stat().st_uid == os.getuid()
            ):
                return path
    return None


def _read(path: Path) -> list[tuple[str, dict[str, Any], dict[str, str]]]:
    """Each target's name, its settings, and where they were written."""
    tree = load_yaml(read_text(path).text, str(path))
    if tree is None:
        return []
    if not isinstance(tree, LinedDict):
        raise UserError(f"{path}:1: this file must be a mapping with the key `targets:`.")
    if "targets" not in tree and tree.keys() & {"recipe", "command", "jobs"}:  # a job file of that name
        return []
    if unknown := [key for key in tree if key not in ("targets", "notify")]:
        problem = f"unknown key '{unknown[0]}'. This file takes `targets:` and `notify:`"
        raise UserError(f"{path}:{tree.lines[unknown[0]]}: {problem}.")
    targets = tree.get("targets") or LinedDict()
    if not isinstance(targets, LinedDict):
        raise UserError(
            f"{path}:{tree.lines['targets']}: `targets` must be a mapping from names to settings."
        )
    return [_read_target(name, targets[name], path, targets.lines[name]) for name in targets]


def _read_target(name: str, tree: Any, path: Path, line: int) -> tuple[str, dict[str, Any], dict[str, str]]:
    places = {**places_of(tree, str(path)), "": f"{path}:{line}"}
    if not isinstance(tree, dict | None):
        raise UserError(f"{places['']}: the target {name} must be a mapping, with keys such as `backend:`.")
    checked = validate(TargetSettings, tree or {}, lambda key: places.get(key.split(".")[0], places[""]))
    settings = checked.model_dump(exclude_none=True)
    if "paths" in settings:
        settings["paths"] = {absolute(near, path.parent): far for near, far in settings["paths"].items()}
    for point, source in settings.get("mounts", {}).items():
        local, mode = re.split(r"(?=:r[ow]$)|$", source, maxsplit=1)
        settings["mounts"][point] = absolute(local, path.parent) + mode
    return name, settings, places

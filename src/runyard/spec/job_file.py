"""The native job file's keys and their types."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from runyard.base.errors import UserError
from runyard.base.places import absolute
from runyard.base.units import parse_duration, parse_size
from runyard.spec.draft import Draft
from runyard.spec.job import Job, Mount, Resources, Resume, Tracker
from runyard.spec.settings import Settings, located, validate
from runyard.spec.sweep import SweepSettings
from runyard.spec.values import Spelled, Tree, as_text, has_key, lookup

_SMALLEST_MEMORY = 1 << 20


def _memory(value: Any) -> Any:
    size = parse_size(value) if isinstance(value, str) else value
    if isinstance(size, int | float) and size < _SMALLEST_MEMORY:
        raise ValueError(f"{value} needs a unit, as in 16G")
    return size


def _pattern(text: str) -> str:
    try:
        named = re.compile(text).groupindex
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    if not named:
        raise ValueError(f"{text!r} names no metric; write a group such as (?P<loss>[0-9.]+)")
    return text


def _variable_names(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} cannot be the name of a variable")
    return env


def _mount_points(mounts: dict[str, Any]) -> dict[str, Any]:
    for path in mounts:
        if not path.startswith("/") or not path.strip("/.") or "\0" in path:
            raise ValueError(f"a mount needs an absolute path below /, not {path!r}")
    return mounts


def _input(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError(f"an input is a path, a glob or $NAME, not {text!r}")
    return text


def _shared(text: str) -> str:
    if "\0" in text or set(os.path.normpath(text.strip()).split("/")) <= {"", os.curdir, os.pardir}:
        raise ValueError(
            f"name a folder such as data/cache, not {text!r}; --in-place shares the whole project"
        )
    return text


def _mount(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else {} if value is None else value


def _resume(value: Any) -> Any:
    if isinstance(value, list):
        return {"args": value}
    if isinstance(value, str):
        return {"args": value.split()} if value.startswith("-") else {"command": value}
    return {} if value is True else None if value is False else value


Duration = Annotated[
    float,
    Field(gt=0),
    BeforeValidator(lambda value: parse_duration(value) if isinstance(value, str) else value),
]
Several = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class ResourceSettings(Settings):
    nodes: PositiveInt = 1
    """Machines; more than one needs a cluster."""
    gpus: NonNegativeInt | Annotated[float, Field(ge=0)] | None = None
    """On each node: whole GPUs or a fraction of one. 0 hides them."""
    cpus: PositiveInt | Annotated[float, Field(gt=0)] | None = None
    """On each node, shared among its processes."""
    processes: PositiveInt | None = None
    """On each node, started as torchrun would."""
    memory: Annotated[int, BeforeValidator(_memory)] | None = None
    """On each node, such as 16G."""
    time: Duration | None = None
    """The limit of one attempt, such as 4h."""
    launcher: Literal["none", "srun"] | None = None
    """`none` runs the command once, with a host file for its own mpirun; `srun`, as sbatch would."""

    @model_validator(mode="after")
    def _shares_one_gpu_at_most(self) -> Self:
        if self.gpus and self.gpus > 1 and self.gpus % 1:
            raise ValueError(f"resources.gpus is a whole number or a fraction of one GPU, not {self.gpus}")
        return self


class MountSettings(Settings):
    source: str | None = None
    """A local file or folder."""
    result: str | None = None
    """The job whose output is mounted."""
    secret: str | None = None
    """The variable whose value the file holds."""
    output: bool = False
    """Mount the run's own output folder."""
    subpath: str | None = None
    """Only this part of it."""
    writable: bool = False
    """Whether the job may write there."""
    dataset: str | None = None
    """A name by which `--mount` can supply it."""
    optional: bool = False
    """The job can run without it."""

    @model_validator(mode="after")
    def _holds_one_thing(self) -> Self:
        if sum(map(bool, (self.source, self.result, self.secret, self.output))) > 1:
            raise ValueError("a mount takes only one of source, result, secret and output")
        if self.subpath and (self.subpath.startswith("/") or ".." in self.subpath.split("/")):
            raise ValueError(f"the subpath {self.subpath} must stay inside what is mounted")
        return self


class ResumeSettings(Settings):
    args: list[str] = Field(default_factory=list)
    """Added to the command when it continues."""
    command: list[str] | str | None = None
    """Run in place of the command when it continues."""


class JobFile(Settings):
    name: str | None = None
    """A template over the config; by default the file's name."""
    description: str = ""
    """Free text."""
    recipe: str | None = None
    """A built-in recipe's name, or module:Class."""
    command: list[str] | str | None = None
    """A list of arguments, or a line for the shell."""
    directory: str | None = None
    """Where the command starts; by default the file's folder."""
    config: dict[str, Any] = Field(default_factory=dict)
    """A recipe's settings, or any values for a command."""
    sweep: SweepSettings | None = None
    resources: ResourceSettings = Field(default_factory=ResourceSettings)
    env: Annotated[dict[str, str], AfterValidator(_variable_names)] = Field(default_factory=dict)
    """Variables, as templates over the config."""
    mounts: Annotated[
        dict[str, Annotated[MountSettings, BeforeValidator(_mount)]], AfterValidator(_mount_points)
    ] = Field(default_factory=dict)
    """What the job sees at each absolute path."""
    image: str | None = None
    """The container image, where the target names a runtime."""
    inputs: Annotated[list[Annotated[str, AfterValidator(_input)]] | None, Several] = None
    """All that a command reads besides its code: paths, globs and `$NAME`. Without it, none is reused."""
    shared: Annotated[list[Annotated[str, AfterValidator(_shared)]], Several] = Field(default_factory=list)
    """Folders of the project that runs write in place, such as a cache of downloads."""
    needs: Annotated[list[str], Several] = Field(default_factory=list)
    """Jobs or runs that must succeed first."""
    retries: NonNegativeInt = 0
    """Further attempts after a failure or a hang."""
    resume: Annotated[ResumeSettings | None, BeforeValidator(_resume)] = None
    """How a command continues."""
    hang_timeout: Duration | None = None
    """Fail when nothing advances for this long. For a recipe the default is 10 minutes."""
    metrics: Annotated[list[Annotated[str, AfterValidator(_pattern)]], Several] = Field(default_factory=list)
    """Regular expressions whose named groups are metrics in the output."""
    tags: Annotated[list[str], Several] = Field(default_factory=list)
    """Labels to filter by."""
    track: Annotated[list[Tracker], Several] = Field(default_factory=list)
    """Trackers that get a copy of the metrics."""
    sbatch: Annotated[list[str], Several] = Field(default_factory=list)
    """More options for Slurm's sbatch. A target's own replace them."""
    notify: Annotated[list[str], Several] = Field(default_factory=list)
    """Commands or webhooks, called when the run or its sweep ends."""

    @model_validator(mode="after")
    def _runs_one_thing(self) -> Self:
        if self.recipe is not None and self.command is not None:
            raise ValueError("give either `recipe` or `command`, not both")
        if self.command is not None and not self.command:
            raise ValueError("`command` is empty")
        if self.recipe is not None and self.resume is not None:
            raise ValueError("`resume` is for commands; a recipe always continues from its checkpoint")
        if self.recipe is not None and self.resources.launcher:
            raise ValueError("`resources.launcher` is for commands; runyard starts a recipe's processes")
        return self

    def job(self, name: str, base: Path) -> Job:
        """The job with no config yet. `base` is what relative paths mean."""
        mounts = {
            path: Mount(**{**mount.model_dump(), "source": mount.source and absolute(mount.source, base)})
            for path, mount in self.mounts.items()
        }
        return Job(
            name=name,
            name_template=self.name or None,
            directory=absolute(self.directory or os.curdir, base),
            description=self.description,
            recipe=self.recipe,
            command=self.command,
            env=self.env,
            resources=Resources(**self.resources.model_dump()),
            mounts=mounts,
            image=self.image,
            inputs=self.inputs,
            shared=self.shared,
            needs=list(dict.fromkeys([*self.needs, *(one.result for one in mounts.values() if one.result)])),
            retries=self.retries,
            resume=Resume(**self.resume.model_dump()) if self.resume else None,
            hang_timeout=self.hang_timeout,
            metric_patterns=self.metrics,
            tags=self.tags,
            track=list(dict.fromkeys(self.track)),
            sbatch=self.sbatch,
            notify=self.notify,
        )


def read_job_file(draft: Draft) -> JobFile:
    data = {key: value for key, value in draft.data.items() if value is not None}
    for key in ("name", "command", "inputs", "shared", "needs", "tags"):
        if key in data:
            data[key] = _as_words(data[key])
    if isinstance(data.get("env"), dict):
        data["env"] = {name: "" if value is None else _as_word(value) for name, value in data["env"].items()}
    if isinstance(resume := data.get("resume"), list):
        data["resume"] = _as_words(resume)
    elif isinstance(resume, dict):
        data["resume"] = {key: _as_words(value) for key, value in resume.items() if value is not None}
    if isinstance(sweep := data.get("sweep"), dict) and sweep.get("method") == "custom":
        problem = "a custom sweep takes its values from a controller, which runyard does not have"
        raise UserError(located(draft.locate("sweep.method"), f"{problem}; set sweep.method=random."))
    return validate(JobFile, data, draft.locate)


def draft_of(job: Job) -> Draft:
    """The native form of a planned job, which plans to the same job."""

    data: Tree = msgspec.to_builtins(job)
    data.pop("spelling", None)
    data["config"] = job.spelled_config()
    data["name"] = data.pop("name_template", None)
    data["metrics"] = data.pop("metric_patterns", None)
    return Draft(data, Path(data.pop("directory")), job.name, dialect="record")


def written(draft: Draft, key: str) -> Tree:
    """A mapping of the draft, such as `config`, with its values as they were written."""
    value = lookup(draft.data, key) if has_key(draft.data, key) else None
    return (value.value if isinstance(value, Spelled) else value) or {}


def _as_words(value: Any) -> Any:
    items = value.value if isinstance(value, Spelled) and isinstance(value.value, list) else value
    return [_as_word(item) for item in items] if isinstance(items, list) else _as_word(items)


def _as_word(value: Any) -> Any:
    if isinstance(value, dict) and list(value.values()) == [None]:  # YAML's reading of a bare {key}
        return f"{{{next(iter(value))}}}"
    return value if isinstance(value, dict | list) else as_text(value)

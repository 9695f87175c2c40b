"""The `Job`: one fully planned piece of work, whatever file it came from."""

from typing import Any, Literal

import msgspec

from runyard.spec.values import Spelled, Tree, as_text, assign, leaves, lookup, plain, spelled

Command = list[str] | str
"""Arguments for a program, or a line for the shell."""
Tracker = Literal["tensorboard", "wandb"]


def is_own_recipe(name: str | None) -> bool:
    """A user's own recipe is named `module:Class`. Importing it imports torch, so a launcher may not."""
    return name is not None and ":" in name


class Resources(msgspec.Struct, frozen=True, kw_only=True):
    nodes: int = 1
    gpus: int | float | None = None  # per node; None reserves none and hides none
    cpus: int | float | None = None  # per node; None lets the queue choose
    processes: int | None = None  # per node
    memory: int | None = None  # bytes
    time: float | None = None  # seconds
    launcher: Literal["none", "srun"] | None = None  # the command runs once, and starts its own processes

    @property
    def local_ranks(self) -> int:
        """How many copies of the job runyard starts on a node that runs any."""
        return 1 if self.launcher else self.processes or 1


class Mount(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a job sees at an absolute path. With none of the first four, the user has yet to say."""

    source: str | None = None  # a local file or folder
    result: str | None = None  # the output of this entry of `needs`
    secret: str | None = None  # a file that holds this variable of the submitter's
    output: bool = False  # the run's own output folder
    subpath: str | None = None
    writable: bool = False
    dataset: str | None = None  # its name where the file came from, by which `--mount` can find it
    optional: bool = False  # the job can run without it


class Resume(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a command continues: with extra arguments, or by another command."""

    args: list[str] = []
    command: Command | None = None


class Job(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    directory: str  # where the command starts, and what its relative paths mean
    name_template: str | None = None
    description: str = ""
    recipe: str | None = None
    command: Command | None = None  # a template over `config`
    config: Tree = {}  # a recipe's is complete, defaults included
    spelling: dict[str, str | list[str]] = {}  # how values were written, by dotted key, where that differs
    env: dict[str, str] = {}  # templates over `config`
    resources: Resources = Resources()
    mounts: dict[str, Mount] = {}
    image: str | None = None
    inputs: list[str] | None = None  # templates over `config`; None leaves unknown what the job reads
    shared: list[str] = []  # written in place; relative to `directory`
    needs: list[str] = []
    retries: int = 0
    resume: Resume | None = None
    hang_timeout: float | None = None
    metric_patterns: list[str] = []
    tags: list[str] = []
    track: list[Tracker] = []
    sbatch: list[str] = []
    notify: list[str] = []
    notes: list[str] = []  # from translating another program's flags; the planner takes them out
    missing: list[str] = []  # likewise: what those flags still need before the job can run

    @property
    def has_own_recipe(self) -> bool:
        return is_own_recipe(self.recipe)

    @property
    def continues(self) -> bool:
        """Whether another attempt goes on from where the last one stopped."""
        return self.recipe is not None or self.resume is not None

    def gpus_on_cluster(self, *, has_gpus: bool) -> float:
        """On each node. A recipe that says nothing takes a GPU for each rank if the cluster has any."""
        if self.resources.gpus is not None:
            return self.resources.gpus
        device = self.config["train"].get("device", "auto") if self.recipe else None
        return self.resources.local_ranks if device == "cuda" or (device == "auto" and has_gpus) else 0

    def spelled_config(self) -> Tree:
        """`config` with each value as it was written."""
        config = self.config
        for key, text in self.spelling.items():
            value = lookup(config, key)
            written = Spelled(value, text) if isinstance(text, str) else list(map(spelled, value, text))
            config = assign(config, key, written)
        return config

    def with_config(self, config: Tree) -> "Job":
        """The job with a config whose values may be `Spelled`."""
        spelling: dict[str, str | list[str]] = {}
        for key, value in leaves(config):
            if isinstance(value, Spelled):
                spelling[key] = value.text
            elif isinstance(value, list) and any(isinstance(item, Spelled) for item in value):
                spelling[key] = [as_text(item) for item in value]
        return self.but(config=plain(config), spelling=spelling)

    def but(self, **changes: Any) -> "Job":
        return msgspec.structs.replace(self, **changes)

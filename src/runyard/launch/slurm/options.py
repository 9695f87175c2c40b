"""Fits the user's own options for sbatch, a job's and a target's, to what runyard asks for."""

import math
from dataclasses import dataclass

import msgspec

from runyard.base.errors import UserError
from runyard.spec import sbatch
from runyard.spec.job import Job
from runyard.spec.sbatch import Option, Options
from runyard.spec.target import Target

# Options that the job's process depends on, and the setting that gives each.
_RESERVED = {
    "array": "sweep",
    "nodes": "resources.nodes",
    "cpus-per-task": "resources.cpus, or the target's cpus",
    "signal": "the target's save_time",
    **dict.fromkeys(("output", "error"), "runyard logs"),
    **dict.fromkeys(("export", "export-file"), "env, or the target's setup"),
    **dict.fromkeys(("wrap", "wait", "test-only"), "runyard run, wait and plan"),
}
_TASKS = ("ntasks", "ntasks-per-node")
_ONLY_FOR_SCRIPTS = {
    "time": "resources.time, or the target's time",
    "dependency": "needs",
    **dict.fromkeys(_TASKS, "resources.processes"),
}
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_PER_GPU = ("cpus-per-gpu", "mem-per-gpu")


@dataclass(frozen=True)
class Shape:
    """What one run asks of Slurm."""

    nodes: int
    processes: int | None
    cpus: float | None  # None leaves them to the site's defaults and the user's options
    gpus: float
    memory: int | None
    seconds: float | None
    continues: bool
    may_repeat: bool
    is_script: bool  # it starts its own tasks with srun
    options: tuple[Option, ...]  # the user's that still hold
    replaced: tuple[Option, ...]  # the job's, by the target's

    @classmethod
    def of(cls, job: Job, target: Target) -> "Shape":
        """A sweep's trials mostly have the same."""
        gpus = job.gpus_on_cluster(has_gpus=bool(target.gpu_type))
        key = msgspec.json.encode([job.resources, job.sbatch, job.continues, job.retries, gpus, target.slurm])
        if key not in _shapes:
            _shapes[key] = cls._work_out(job, target, gpus)
        return _shapes[key]

    @classmethod
    def _work_out(cls, job: Job, target: Target, gpus: float) -> "Shape":
        wanted, is_script = job.resources, job.resources.launcher == "srun"
        own, sites = sbatch.parse(job.sbatch), _of_target(target)
        options = own | sites
        if any(name in sites for name in _MEMORY):
            options = _without(own, *_MEMORY) | sites
        if "gres" in own and "gres" in sites:
            options["gres"] = f"{own['gres']},{sites['gres']}"
        replaced = [Option(*pair) for pair in own.items() if options.get(pair[0], "") != pair[1]]
        has_gpus = bool(gpus) or (wanted.gpus is None and _asks_for_gpus(options))
        if not has_gpus:
            options = _without_gpus(_without(options, *_PER_GPU))
        cpus = wanted.cpus or (None if "cpus-per-gpu" in options else target.slurm.cpus)
        if not (cpus or has_gpus or is_script or "exclusive" in options):
            cpus = wanted.processes or 1
        has_memory = any(name in options for name in _MEMORY)
        seconds = wanted.time or (None if "time" in options else target.slurm.time)
        overruled = [*(["cpus-per-gpu"] if cpus else []), *(_MEMORY if wanted.memory else [])]
        overruled += ["time"] if seconds else []
        overruled += [] if _tasks_agree(options, job) else _TASKS
        return cls(
            nodes=wanted.nodes,
            processes=wanted.processes,
            cpus=cpus,
            gpus=gpus,
            memory=wanted.memory or (None if has_memory else target.slurm.memory),
            seconds=seconds,
            continues=job.continues,
            may_repeat=job.continues or job.retries > 0,
            is_script=is_script,
            options=tuple(Option(*pair) for pair in _without(options, *overruled).items()),
            replaced=tuple(option for option in replaced if option.name != "gres"),
        )

    def request(self, runs: int, gpu_type: str | None) -> Options:
        """For that many runs side by side."""
        given: Options = dict(self.options)
        asked: Options = {"nodes": str(self.nodes)}
        tasks = (self.processes or 1) if self.is_script else 1
        if not any(name in given for name in _TASKS) and (self.processes or not self.is_script):
            asked["ntasks-per-node"] = str(tasks)
        if self.cpus:
            asked["cpus-per-task"] = str(math.ceil(self.cpus * runs / tasks))
        elif not self.is_script and "cpus-per-gpu" not in given:  # at least a CPU for each process
            asked["ntasks-per-node"] = str((self.processes or 1) * runs)
        gpus, written = gpu_count(self.gpus, runs), sbatch.gpus_of(given, self.nodes, tasks)
        if gpus and not (written and written.per_node == gpus and gpu_type in (None, written.kind)):
            kind = gpu_type or (written and written.kind)
            gres = ":".join(filter(None, ["gpu", kind or None, str(gpus)]))
            asked["gres"] = ",".join([gres, *sbatch.other_gres(given)])
            given = _without(given, "gres", *sbatch.GPU_OPTIONS)
        if self.memory:
            asked["mem"] = f"{math.ceil(self.memory * runs / 2**20)}M"
        return asked | given


_shapes: dict[bytes, Shape] = {}


def gpu_count(each: float, runs: int) -> int:
    """Runs that want a fraction of a GPU share one as far as they fit on it."""
    return math.ceil(runs / math.floor(1 / each)) if 0 < each < 1 else int(each) * runs


def check_options(target: Target, job: Job) -> None:
    of_job = _RESERVED if job.resources.launcher == "srun" else _RESERVED | _ONLY_FOR_SCRIPTS
    for owner, lines, reserved in (
        (f"the target {target.name}", target.slurm.sbatch, _RESERVED | _ONLY_FOR_SCRIPTS),
        (job.name, job.sbatch, of_job | {"chdir": "directory"}),
    ):
        try:
            options = sbatch.parse(lines)
        except ValueError as error:
            raise UserError(f"the sbatch options of {owner}: {error}.") from None
        if name := next((name for name in options if name in reserved), None):
            raise UserError(f"{owner} cannot give sbatch --{name}; use {reserved[name]}.")


def _of_target(target: Target) -> Options:
    named = {name: getattr(target.slurm, name) for name in ("partition", "account", "qos", "constraint")}
    return {name: value for name, value in named.items() if value} | sbatch.parse(target.slurm.sbatch)


def _tasks_agree(options: Options, job: Job) -> bool:
    """They do not after an override such as resources.nodes=1."""
    nodes, each = job.resources.nodes, job.resources.processes or 1
    total, per_node = (int(text) if (text := options.get(name) or "").isdecimal() else 0 for name in _TASKS)
    return math.ceil(total / nodes) == each if total else per_node == each


def _asks_for_gpus(options: Options) -> bool:
    return "gpus-per-socket" in options or sbatch.gpus_of(options, 1, 1) is not None


def _without_gpus(options: Options) -> Options:
    rest = _without(options, "gres", *sbatch.GPU_OPTIONS)
    return rest | {"gres": ",".join(other)} if (other := sbatch.other_gres(options)) else rest


def _without(options: Options, *names: str) -> Options:
    return {name: value for name, value in options.items() if name not in names}

"""Brings a recipe's `parallel.*` and its job's `resources.*` into agreement, or says what would work."""

import math

from msgspec.structs import replace

from runyard.base.errors import UserError
from runyard.base.units import count
from runyard.plan.blueprint import Blueprint
from runyard.spec.draft import COMMAND_LINE
from runyard.spec.job import Job
from runyard.spec.settings import located
from runyard.train.config import stage_mismatch


def with_layout(job: Job, blueprint: Blueprint) -> Job:
    """`parallel.data` and `resources.processes` are filled in. What was typed or swept wins over the rest."""
    if job.recipe is None:
        return job
    planner = _LayoutPlanner(job, blueprint)
    try:
        return planner.resolved()
    except UserError as error:
        place = COMMAND_LINE if planner.typed else blueprint.draft.locate("config.parallel")
        raise UserError(located(place, str(error))) from None


class _LayoutPlanner:
    def __init__(self, job: Job, blueprint: Blueprint) -> None:
        self.job, self.notes = job, list(job.notes)
        self.is_translated = blueprint.draft.original is not None
        self.typed = _typed_keys(blueprint)
        self.layers: list[int] | None = job.config["parallel"]["stages"]
        self.replicas: int | None = job.config["parallel"]["data"]
        self.device = job.config["train"]["device"]
        resources = job.resources
        self.nodes, self.gpus = resources.nodes, 0 if self.device == "cpu" else int(resources.gpus or 0)
        follows_gpus = "resources.gpus" in self.typed and "resources.processes" not in self.typed
        self.per_node = (follows_gpus and self.gpus) or resources.processes or self.gpus  # 0 if unsaid

    @property
    def stages(self) -> int:
        return len(self.layers or [0])

    @property
    def ranks(self) -> int:
        return self.nodes * (self.per_node or 1)

    def resolved(self) -> Job:
        job, resources = self.job, self.job.resources
        self._drop_foreign_stages()
        if mismatch := stage_mismatch(self.layers, job.config["model"].get("layers")):
            raise UserError(mismatch)
        if self.device == "xla":
            return self._on_xla()
        if (per_node := self._processes_per_node()) != self.per_node and self.gpus:
            resources = replace(resources, gpus=per_node)
        replicas = self.nodes * per_node // self.stages
        self._check(replicas, per_node, resources.gpus)
        parallel = {**job.config["parallel"], "data": replicas, "stages": self.layers}
        if parallel["shard"] and replicas == 1:
            self.notes.append("parallel.shard has no effect on one replica. Add more with parallel.data=N.")
        if per_node > 1 or resources.processes:
            resources = replace(resources, processes=per_node)
        return job.but(config={**job.config, "parallel": parallel}, resources=resources, notes=self.notes)

    def _on_xla(self) -> Job:
        """Each device is a replica, and only the job itself can count them."""
        if self.per_node > 1:
            raise UserError(
                "train.device=xla drives all of a host's devices from one process. Use resources.processes=1 "
                "resources.gpus=0, or for a pod resources.nodes=HOSTS."
            )
        if self.replicas and ("parallel.data" in self.typed or self.replicas > 1):
            self.notes.append("parallel.data has no effect on xla, where every device is a replica.")
        parallel = {**self.job.config["parallel"], "data": None, "stages": self.layers}
        return self.job.but(config={**self.job.config, "parallel": parallel}, notes=self.notes)

    def _drop_foreign_stages(self) -> None:
        """A file that was written for other hardware must run on what there is."""
        if not self.is_translated or "parallel.stages" in self.typed:
            return
        if self.stages == 1:
            self.layers = None
        elif self.ranks % self.stages or self.ranks < (self.replicas or 1) * self.stages:
            self.notes.append(
                f"The original cuts the model into {self.stages} pipeline stages, {self.layers}. With "
                f"{count(self.ranks, 'device')} it runs unsplit, with the same results. To split it, add "
                f"resources.gpus={self.stages}, or on CPUs resources.processes={self.stages}."
            )
            self.layers = None

    def _processes_per_node(self) -> int:
        asked = self.replicas and self.replicas * self.stages
        if asked == self.ranks:
            return self.per_node or 1
        is_count_typed = bool(self.per_node and self.typed & {"resources.gpus", "resources.processes"})
        # New stages share out the GPUs that a job has, and on CPUs they add processes.
        is_asked_anew = "parallel.data" in self.typed or ("parallel.stages" in self.typed and not self.gpus)
        can_resize = not self.per_node or (is_asked_anew and not is_count_typed)
        if asked and can_resize and asked % self.nodes == 0:
            return asked // self.nodes
        if asked and ("parallel.data" in self.typed or not self.typed):
            remedy = (
                self._other_count()
                if self.ranks % self.stages
                else f"parallel.data={self.ranks // self.stages}"
            )
            raise UserError(
                f"parallel.data={self.replicas}{f' with {self.stages} stages' * (self.stages > 1)} takes "
                f"{count(asked, 'rank')}, but the resources give {self.ranks}. Use {remedy}."
            )
        if self.per_node and self.ranks % self.stages == 0:
            return self.per_node
        if self.per_node and (is_count_typed or "parallel.stages" not in self.typed):
            raise UserError(
                f"parallel.stages has {self.stages} stages, which {count(self.ranks, 'rank')} "
                f"cannot share evenly. Use {self._other_count()}, or parallel.stages=null."
            )
        return self._fewest_per_node()

    def _fewest_per_node(self) -> int:
        return math.lcm(self.nodes, self.stages) // self.nodes

    def _other_count(self) -> str:
        per_node = self._fewest_per_node()
        keys = ["gpus"] * bool(self.gpus) + ["processes"] * bool(
            self.job.resources.processes or not self.gpus
        )
        settings = " ".join(f"resources.{key}={per_node}" for key in keys)
        return settings + f" parallel.data={self.nodes * per_node // self.stages}" * bool(self.replicas)

    def _check(self, replicas: int, per_node: int, gpus: float | None) -> None:
        if replicas > (batch := self.job.config["train"]["batch_size"]):
            others = " and ".join(sorted(key for key in self.typed if key.startswith("resources.")))
            instead = f" in place of {others}" if others else ""
            raise UserError(
                f"{replicas} replicas cannot share a batch of {count(batch, 'sample')}. Use "
                f"train.batch_size={replicas}, or parallel.data={batch}{instead}."
            )
        if per_node > 1 and self.device != "cpu" and 0 < (gpus or 0) < per_node:
            raise UserError(
                f"{per_node} processes on a node need a GPU each, and resources.gpus is {gpus:g}. "
                f"Use resources.gpus={per_node}, or resources.gpus=0."
            )
        if self.device == "mps" and self.nodes * per_node > 1:
            raise UserError("train.device=mps takes one process only. Use train.device=cpu.")


def _typed_keys(blueprint: Blueprint) -> set[str]:
    """Those of the layout's keys that were swept, or set on the command line."""
    given = {*blueprint.typed_keys, *blueprint.parameters}
    given |= {key for key, place in blueprint.draft.places.items() if place == COMMAND_LINE}
    keys = ("parallel.data", "parallel.stages", "resources.nodes", "resources.gpus", "resources.processes")
    return {key for key in keys if given & {key, key.partition(".")[0]}}

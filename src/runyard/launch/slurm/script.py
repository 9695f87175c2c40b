"""Divides runs into sbatch calls, and writes each call's script. Nothing here calls Slurm."""

import math
import re
import shlex
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from runyard.base.errors import UserError
from runyard.spec.job import Job
from runyard.spec.target import Target
from runyard.store.sweeps import BAYES_AT_ONCE
from runyard.store.tickets import Ticket

_SHORTEST_SIGNALLED = 120  # Slurm may send a signal a minute early
# Options that the job's process depends on, and the setting that gives each.
_RESERVED = {
    ("--array", "-a"): "sweep",
    ("--time", "-t"): "resources.time, or the target's time",
    ("--nodes", "-N"): "resources.nodes",
    ("--ntasks", "-n", "--ntasks-per-node"): "resources.processes",
    ("--cpus-per-task", "-c"): "resources.cpus, or the target's cpus",
    ("--dependency", "-d"): "needs",
    ("--signal",): "the target's save_time",
    ("--output", "-o", "--error", "-e"): "runyard logs",
    ("--export", "--export-file"): "env, or the target's setup",
    ("--clusters", "-M"): "the variable SLURM_CLUSTERS",
    ("--wrap", "--wait", "-W", "--test-only"): "runyard run, wait and plan",
}

T = TypeVar("T")


@dataclass(frozen=True)
class Shape:
    """What one run asks of Slurm."""

    nodes: int
    cpus: float
    gpus: float
    memory: int | None
    seconds: float | None
    continues: bool
    may_repeat: bool

    @classmethod
    def of(cls, job: Job, target: Target) -> "Shape":
        wanted = job.resources
        return cls(
            nodes=wanted.nodes,
            cpus=wanted.cpus or target.slurm.cpus or wanted.processes or 1,
            gpus=job.gpus_on_cluster(has_gpus=bool(target.gpu_type)),
            memory=wanted.memory or target.slurm.memory,
            seconds=wanted.time or target.slurm.time,
            continues=job.continues,
            may_repeat=job.continues or job.retries > 0,
        )


class Member(NamedTuple):
    run: int
    job: Job
    needs: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Family:
    """A single run, or the trials of one sweep."""

    name: str
    members: list[Member]
    parallel: int | None = None
    is_bayes: bool = False


@dataclass(frozen=True)
class Order:
    """One call of sbatch."""

    name: str
    shape: Shape
    slots: list[list[int]]
    at_once: int
    throttle: int | None
    follows: "Order | None"  # must end first, so that a sweep in several arrays keeps to its `parallel`

    @property
    def seconds(self) -> float | None:
        rounds = math.ceil(len(self.slots[0]) / self.at_once)
        return self.shape.seconds and self.shape.seconds * rounds


def orders_for(family: Family, target: Target, array_size: int) -> list[Order]:
    parallel = family.parallel or (BAYES_AT_ONCE if family.is_bayes else None)
    alike = defaultdict(list)
    for run, job, needs in family.members:
        alike[Shape.of(job, target), needs].append(run)
    most_at_once = min(target.slurm.runs_at_once, parallel or target.slurm.runs_at_once)
    jobs_at_once = parallel and parallel // most_at_once
    chains = jobs_at_once and max(1, jobs_at_once // array_size)
    orders: list[Order] = []
    for (shape, _), runs in alike.items():
        for slots in _split(_split(runs, target.slurm.runs_per_job), array_size):
            at_once = 1 if shape.nodes > 1 else min(most_at_once, len(slots[0]))
            follows = orders[-chains] if chains and len(orders) >= chains else None
            throttle = jobs_at_once if jobs_at_once and jobs_at_once < len(slots) else None
            orders.append(Order(family.name, shape, slots, at_once, throttle, follows))
    return orders


def save_time(target: Target, limit: float | None) -> float:
    """How long before its limit a job is told to save. A short job must still get time to work."""
    return target.slurm.save_time if limit is None else min(target.slurm.save_time, limit / 4)


def options_for(order: Order, target: Target, ticket: Ticket) -> dict[str, object]:
    """sbatch's long options. True is a switch."""
    shape, seconds, is_array = order.shape, order.seconds, len(order.slots) > 1
    gpus = gpu_count(shape.gpus, order.at_once)
    is_warned = shape.continues and (seconds is None or seconds >= _SHORTEST_SIGNALLED)
    throttle = f"%{order.throttle}" if order.throttle else ""
    options = {
        "job-name": re.sub(r"[^\w.+=-]+", "_", order.name, flags=re.ASCII)[:60],
        "chdir": ticket.path,
        "output": f"{str(ticket.path).replace('%', '%%')}/output-{'%a' if is_array else 0}.txt",
        "open-mode": "append",
        "export": "ALL",
        "array": is_array and f"0-{len(order.slots) - 1}{throttle}",
        "partition": target.slurm.partition,
        "account": target.slurm.account,
        "qos": target.slurm.qos,
        "constraint": target.slurm.constraint,
        "nodes": shape.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": math.ceil(shape.cpus * order.at_once),
        "gres": gpus and ":".join(filter(None, ["gpu", target.gpu_type, str(gpus)])),
        "mem": shape.memory and f"{math.ceil(shape.memory * order.at_once / 2**20)}M",
        "time": seconds and math.ceil(seconds / 60),
        "signal": is_warned and f"B:USR1@{math.ceil(save_time(target, seconds))}",
        "requeue" if shape.may_repeat else "no-requeue": True,
    }
    return {name: value for name, value in options.items() if value}


def gpu_count(each: float, runs: int) -> int:
    """Runs that want a fraction of a GPU share one as far as they fit on it."""
    return math.ceil(runs / math.floor(1 / each)) if 0 < each < 1 else int(each) * runs


def render(order: Order, target: Target, ticket: Ticket) -> str:
    options = [
        f"--{name}" if value is True else f"--{name}={shlex.quote(str(value))}"
        for name, value in options_for(order, target, ticket).items()
    ]
    command = [
        target.python or sys.executable,
        "-P",
        "-m",
        "runyard.launch.slurm.allocation",
        str(ticket.path),
    ]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in (*options, *target.slurm.sbatch)),
        "trap '' USR1",  # a partition's short limit sends the warning at once, before anything can heed it
        "set -e",
        *(line.rstrip("\n") for line in target.setup),
        f"exec {shlex.join(command)}",
    ]
    return "\n".join(lines) + "\n"


def check_options(target: Target) -> None:
    for word in (word for line in target.slurm.sbatch for word in line.split() if word.startswith("-")):
        option = word.partition("=")[0] if word.startswith("--") else word[:2]
        for names, setting in _RESERVED.items():
            if option in names:
                raise UserError(f"the target {target.name} cannot give sbatch {option}; use {setting}.")


def _split(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]

"""Divides runs into sbatch calls, and writes each call's script. Nothing here calls Slurm.

A sweep beyond `MaxArraySize` or `max_array_tasks` becomes several arrays, which are chained if `parallel`
requires it. `plan` prints the script that `run` submits, unless `run` skips trials or adds needed jobs.
"""

import math
import re
import shlex
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from runyard.launch.slurm.options import Shape
from runyard.spec.job import Job
from runyard.spec.sbatch import Option, Options
from runyard.spec.target import Target
from runyard.store.sweeps import BAYES_AT_ONCE
from runyard.store.tickets import Ticket

_SHORTEST_SIGNALLED = 120  # Slurm may send a signal a minute early

T = TypeVar("T")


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
            at_once = 1 if shape.nodes > 1 or shape.is_script else min(most_at_once, len(slots[0]))
            follows = orders[-chains] if chains and len(orders) >= chains else None
            throttle = jobs_at_once if jobs_at_once and jobs_at_once < len(slots) else None
            orders.append(Order(family.name, shape, slots, at_once, throttle, follows))
    return orders


def save_time(target: Target, limit: float | None) -> float:
    """How long before its limit a job is told to save. A short job must still get time to work."""
    return target.slurm.save_time if limit is None else min(target.slurm.save_time, limit / 4)


def options_for(order: Order, target: Target, ticket: Ticket) -> Options:
    shape, seconds, is_array = order.shape, order.seconds, len(order.slots) > 1
    is_warned = shape.continues and (seconds is None or seconds >= _SHORTEST_SIGNALLED)
    throttle = f"%{order.throttle}" if order.throttle else ""
    own = {
        "job-name": re.sub(r"[^\w.+=-]+", "_", order.name, flags=re.ASCII)[:60],
        "chdir": ticket.path,
        "output": f"{str(ticket.path).replace('%', '%%')}/output-{'%a' if is_array else 0}.txt",
        "open-mode": "append",
        "export": "ALL",
        "array": is_array and f"0-{len(order.slots) - 1}{throttle}",
        "time": seconds and math.ceil(seconds / 60),
        "signal": is_warned and f"B:USR1@{math.ceil(save_time(target, seconds))}",
    }
    options: Options = {name: str(value) for name, value in own.items() if value}
    options["requeue" if shape.may_repeat else "no-requeue"] = None
    return options | shape.request(order.at_once, target.gpu_type)


def render(order: Order, target: Target, ticket: Ticket) -> str:
    command = [
        target.python or sys.executable,
        "-P",
        "-m",
        "runyard.launch.slurm.allocation",
        str(ticket.path),
    ]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {Option(*pair)}" for pair in options_for(order, target, ticket).items()),
        *(f"# The target's settings replace the job's {option}" for option in order.shape.replaced),
        "trap '' USR1",  # a partition's short limit sends the warning at once, before anything can heed it
        "set -e",
        *(line.rstrip("\n") for line in target.setup),
        f"exec {shlex.join(command)}",
    ]
    return "\n".join(lines) + "\n"


def _split(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]

"""What this machine has, and whether a job could ever fit on it."""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from runyard.base.errors import UserError
from runyard.base.processes import usable_cpus, visible_gpus
from runyard.base.units import count, format_size
from runyard.spec.job import Job


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: int
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them

    def check(self, job: Job) -> None:
        """Refuse what no amount of waiting would allow, with the override that would fit."""
        wanted, fixes = job.resources, {}
        if wanted.nodes > 1:
            fixes["nodes=1"] = f"{wanted.nodes} nodes, and this machine is one"
        if (wanted.cpus or 0) > self.cpus:
            fixes[f"cpus={self.cpus}"] = f"{wanted.cpus:g} CPUs, and this machine has {self.cpus}"
        if wanted.gpus and wanted.gpus > len(self.gpus):
            fixes[f"gpus={len(self.gpus)}"] = (
                f"{count(wanted.gpus, 'GPU')}, and this machine has {len(self.gpus)}"
            )
        if wanted.memory and wanted.memory > self.memory:
            sizes = f"{format_size(wanted.memory)} of memory, and this machine has {format_size(self.memory)}"
            fixes[f"memory={self.memory >> 20}M"] = sizes
        if fixes:
            overrides = " ".join(f"resources.{fix}" for fix in fixes)
            raise UserError(
                f"{job.name} asks for {'; '.join(fixes.values())}. To run it here, add: {overrides}"
            )

    def gpus_for(self, job: Job, *, is_trial: bool = True) -> float:
        """A job that says nothing takes a GPU for each rank if it can, so trials spread over them.

        A command outside a sweep takes them all, since it may use every one that it sees.
        """
        if job.resources.gpus is not None:
            return job.resources.gpus
        if job.recipe is not None:
            uses_cuda = job.config["train"].get("device", "auto") in ("auto", "cuda")
        elif "CUDA_VISIBLE_DEVICES" in job.env:  # it chooses its own
            uses_cuda = False
        elif is_trial:
            uses_cuda = True
        else:
            return len(self.gpus)
        return min(job.resources.local_ranks, len(self.gpus)) if uses_cuda else 0

    def threads_for(self, job: Job, at_once: int) -> int | None:
        """For each rank: the job's own wish, else an even share. A lone process is left to use every CPU."""
        ranks = job.resources.processes or 1
        if (own := _thread_count(job.env)) is not None:
            return own
        if job.resources.cpus is not None:
            return max(1, int(job.resources.cpus) // ranks)
        if gpus := self.gpus_for(job):
            at_once = min(at_once, int(len(self.gpus) / gpus))
        sharers = at_once * ranks
        return _thread_count(os.environ) or (max(1, self.cpus // sharers) if sharers > 1 else None)

    def cpus_for(self, job: Job, parallel: int | None) -> float:
        """What the queue sets aside. `parallel` may ask for more trials at once than there are CPUs."""
        if job.resources.cpus is not None:
            return job.resources.cpus
        return min(
            (_thread_count(job.env) or 1) * (job.resources.processes or 1), self.cpus / (parallel or 1)
        )


@functools.cache
def this_machine() -> Machine:
    if (gpus := visible_gpus()) is None:
        gpus = tuple(line[0].strip() for line in _gpu_table())
    return Machine(usable_cpus(), psutil.virtual_memory().total, gpus)


def describe_hardware() -> dict[str, Any]:
    system = os.uname()
    processor = system.machine
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as info:
        processor = next(line for line in info if line.startswith("model name")).partition(":")[2].strip()
    return {
        "system": f"{system.sysname} {system.release} {system.machine}",
        "processor": processor,
        "cpus": usable_cpus(),
        "memory": psutil.virtual_memory().total,
        "gpus": [", ".join(line[1:]) for line in _gpu_table()],
    }


def _thread_count(env: Mapping[str, str]) -> int | None:
    text = env.get("OMP_NUM_THREADS", "")
    return int(text) or None if text.isdecimal() else None


@functools.cache
def _gpu_table() -> list[list[str]]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=index,name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in result.stdout.splitlines() if line]

"""Starts a run's supervisors inside a Slurm job.

Before Slurm 26.05.3 a step with --overlap can lack some of its job's GPUs, so no such step runs a job.
On one node the supervisor needs no step. On several, one step holds everything. A script that has its own
srun starts outside any step, as under sbatch, and the other nodes' supervisors leave it their resources.
"""

import contextlib
import math
import os
import re
import signal
import subprocess
import sys

from runyard.launch.slurm import commands
from runyard.launch.slurm.options import Shape, gpu_count
from runyard.store.run import Attempt
from runyard.store.tickets import TicketRecord

_GPUS = "CUDA_VISIBLE_DEVICES"
# --no-kill lets node zero outlive another node.
_SRUN = ["srun", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--ntasks-per-node=1", "--cpu-bind=none"]
_ALL_MEMORY = "--mem=0"  # which also leaves it to other steps
_ASIDE = ["--overlap", "--gres=none"]
# What the job's options become, and srun would take for its own.
_SHAPING = re.compile(
    r"SLURM_(?:NTASKS\w*|NPROCS|[CG]PUS(?:_PER_\w+)?|TRES_\w+|GPU_BIND|GRES\w*|MEM_PER_GPU|DISTRIBUTION)"
)
_PARTING_SECONDS = 5.0


class Ear:
    """A step that does nothing. Slurm warns of a preemption by signalling a job's steps, not its script."""

    def __init__(self) -> None:
        self._srun: subprocess.Popen[bytes] | None = None

    def listen(self) -> None:
        if self._srun is None:
            self._srun = subprocess.Popen(
                [*_SRUN, *_ASIDE, "--nodes=1", "--ntasks=1", "--job-name=runyard", "cat"],
                env=_environment(is_aside=True),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def has_heard(self) -> bool:
        """Whether the steps have been told to end since the last call."""
        if self._srun is None or (code := self._srun.poll()) is None or code <= 128:
            return False
        self.close()
        if code - 128 in (signal.SIGTERM, signal.SIGINT):
            return True
        self.listen()
        return False

    def close(self) -> None:
        if self._srun is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._srun.communicate(timeout=_PARTING_SECONDS)
            self._srun.kill()
            self._srun = None


def start_supervisors(
    attempt: Attempt, ticket: TicketRecord, allocation: str, subqueue: int, ear: Ear
) -> list["subprocess.Popen[bytes]"]:
    job = attempt.request().job
    shape = Shape.of(job, ticket.target)
    supervisor = [sys.executable, "-P", "-m", "runyard.launch.supervisor", attempt.folder]
    if job.resources.gpus == 0 or (shape.gpus and ticket.at_once > 1 and _GPUS in os.environ):
        supervisor.append(" ".join(_gpus_of(subqueue, shape.gpus)))
    elif shape.gpus and shape.nodes == 1 and _GPUS in os.environ:
        supervisor.append(os.environ[_GPUS].replace(",", " "))
    supervisor.append(f"--allocation={allocation}")
    if not shape.is_script:
        supervisor.append(f"--cpus={max(1, int(os.environ.get('SLURM_CPUS_ON_NODE', 1)) // ticket.at_once)}")
    if shape.continues:
        supervisor.append("--no-time-limit")
    if shape.nodes == 1:
        ear.listen()
        return [_start(attempt, supervisor)]
    hosts = commands.host_names()
    supervisor.append(f"--hosts={','.join(hosts)}")
    if not shape.is_script:
        return [_start(attempt, _on_nodes(hosts, 0, [_ALL_MEMORY], supervisor))]
    ear.listen()
    others = _on_nodes(hosts, 1, [*_ASIDE, f"--nodelist={','.join(hosts[1:])}"], supervisor)
    return [_start(attempt, supervisor), _start(attempt, others, is_aside=True)]


def _on_nodes(hosts: list[str], first: int, options: list[str], supervisor: list[str]) -> list[str]:
    count = len(hosts) - first
    srun = [*_SRUN, f"--nodes={count}", f"--ntasks={count}", "--input=none", *options]
    return [*srun, "sh", "-c", f'exec "$@" --node="$((SLURM_PROCID + {first}))"', "runyard", *supervisor]


def _start(attempt: Attempt, argv: list[str], *, is_aside: bool = False) -> "subprocess.Popen[bytes]":
    with (attempt.path / "supervisor.txt").open("ab") as faults:
        return subprocess.Popen(
            argv,
            env=_environment(is_aside=is_aside),
            cwd=attempt.run.path.parent,
            stdin=subprocess.DEVNULL,
            stdout=faults,
            stderr=faults,
            start_new_session=True,
        )


def _environment(*, is_aside: bool) -> dict[str, str]:
    kept = {name: text for name, text in os.environ.items() if not (is_aside and _SHAPING.fullmatch(name))}
    return kept | {"SLURM_EXPORT_ENV": "ALL"}


def _gpus_of(subqueue: int, each: float) -> list[str]:
    """The part of the job's GPUs for the run in that place."""
    last = gpu_count(each, subqueue + 1)
    return os.environ.get(_GPUS, "").split(",")[last - math.ceil(each) : last]

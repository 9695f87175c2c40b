"""What every backend offers, and the one for this machine. Each method works on many runs at once."""

import abc
import importlib
from typing import TYPE_CHECKING

from runyard.spec.job import Job
from runyard.spec.target import Target
from runyard.store.home import Home
from runyard.store.run import Run
from runyard.store.tickets import open_tickets

if TYPE_CHECKING:
    from runyard.launch.submission import Submission
    from runyard.plan.planner import Group

_PLACES = {
    "local": f"{__name__}:LocalBackend",
    "slurm": "runyard.launch.slurm.backend:SlurmBackend",
    "ray": "runyard.launch.ray_backend:RayBackend",
}


class Backend(abc.ABC):
    """`poll`, `cancel` and `requeue` do nothing where a process of runyard's own keeps the queue."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @abc.abstractmethod
    def check(self, job: Job) -> None:
        """Refuse a job that could never run there. Called before any run is made."""

    @abc.abstractmethod
    def render(self, groups: list["Group"]) -> str:
        """What `submit` would send, for `plan`."""

    @abc.abstractmethod
    def submit(self, submission: "Submission") -> None:
        """Hand over the attempts so that they need no terminal. Those that are refused are withdrawn."""

    def poll(self, home: Home) -> None:  # noqa: B027
        """Bring the scheduler's news into the home's files, from which status is derived."""

    def cancel(self, runs: list[Run]) -> None:  # noqa: B027
        """Give up the scheduler's jobs that these runs, having ended, no longer need."""

    def requeue(self, runs: list[Run]) -> None:  # noqa: B027
        """Have the scheduler start these runs' jobs again, for the attempts that are queued."""

    def threads_for(self, job: Job, trials: int, parallel: int | None) -> int | None:
        """For each rank. A node is not the job's to fill, so it gets what it asked for."""
        own = job.env.get("OMP_NUM_THREADS", "")
        cpus = job.resources.cpus or self.target.cpus or 1
        return (own.isdecimal() and int(own)) or max(1, int(cpus) // (job.resources.processes or 1))


class LocalBackend(Backend):
    def check(self, job: Job) -> None:
        from runyard.launch.machine import this_machine
        from runyard.launch.mounts import check_can_mount

        this_machine().check(job)
        if not (job.image and self.target.container):
            check_can_mount(job)

    def render(self, groups: list["Group"]) -> str:
        return ""

    def submit(self, submission: "Submission") -> None:
        from runyard.launch.local import detach

        detach(submission.launcher(), submission.attempts, submission.watched, submission.secrets)

    def threads_for(self, job: Job, trials: int, parallel: int | None) -> int | None:
        from runyard.launch.machine import this_machine

        machine = this_machine()
        return machine.threads_for(job, min(trials, parallel or machine.cpus))


def backend_of(target: Target) -> Backend:
    module, _, name = _PLACES[target.backend].partition(":")
    return getattr(importlib.import_module(module), name)(target)


def refresh(home: Home) -> None:
    """Call this before looking at statuses, as often as you like. It is free if nothing is on Slurm."""
    if open_tickets(home.path):
        backend_of(Target(name="slurm", backend="slurm")).poll(home)

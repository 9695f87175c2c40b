"""What every backend offers. Each method works on many runs at once."""

import abc
import contextlib
import functools
import importlib
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.target import Target
from runyard.store.home import Home
from runyard.store.launchers import Launcher, unannounced_folder
from runyard.store.records import DamagedRecord
from runyard.store.remote_homes import remote_homes
from runyard.store.run import Attempt, Run
from runyard.store.tickets import Ticket, open_tickets

if TYPE_CHECKING:
    from runyard.plan.planner import Group

_PLACES = {
    "local": "runyard.launch.local.backend:LocalBackend",
    "slurm": "runyard.launch.slurm.backend:SlurmBackend",
    "ray": "runyard.launch.ray.backend:RayBackend",
    "ssh": "runyard.launch.ssh.backend:SshBackend",  # in front of any of those
}


@dataclass(frozen=True)
class Handover:
    """What a backend is given to start."""

    home: Home
    launcher: Launcher
    attempts: list[Attempt]
    watched: list[Run]  # live under another launcher
    secrets: Secrets
    cluster_env: dict[str, str]  # what a job on another host inherits

    @property
    def runs(self) -> list[Run]:
        """All that have yet to end."""
        return [attempt.run for attempt in self.attempts] + self.watched


class Listener:
    """Told what happens, for a display. By default, nobody is watching."""

    def waiting(self, run: Run, reason: str) -> None: ...

    def started(self, run: Run) -> None: ...

    def ended(self, run: Run) -> None: ...

    def stopping(self) -> None: ...

    def tick(self) -> None: ...


class Backend(abc.ABC):
    """`poll`, `cancel` and `requeue` do nothing where a process of runyard's own keeps the queue."""

    runs_in_foreground = False  # whether `follow` itself starts the attempts, and a signal stops them

    def __init__(self, target: Target) -> None:
        self.target = target

    @abc.abstractmethod
    def check(self, job: Job) -> None:
        """Refuse a job that could never run there. Called before any run is made."""

    @abc.abstractmethod
    def render(self, groups: list["Group"]) -> str:
        """What `submit` would send, for `plan`."""

    @abc.abstractmethod
    def submit(self, handover: Handover) -> None:
        """Hand over the attempts so that they need no terminal. Those that are refused are withdrawn."""

    @abc.abstractmethod
    def follow(self, handover: Handover, listener: Listener) -> int | None:
        """Report on the runs until all have ended. Returns the signal that cut it short, if one did.

        It comes after `submit`, or in its place if the backend `runs_in_foreground`.
        """

    def poll(self, home: Home) -> None:  # noqa: B027
        """Bring the scheduler's news into the home's files, from which status is derived."""

    def cancel(self, runs: list[Run]) -> None:  # noqa: B027
        """Give up the scheduler's jobs that these runs, having ended, no longer need."""

    def requeue(self, runs: list[Run]) -> None:  # noqa: B027
        """Have the scheduler start these runs' jobs again, for the attempts that are queued."""

    def threads_for(self, job: Job, trials: int, parallel: int | None) -> int | None:
        """For each rank. A node is not the job's to fill, so it gets what it asked for."""
        own = job.env.get("OMP_NUM_THREADS", "")
        cpus = job.resources.cpus or self.default_cpus()
        return (own.isdecimal() and int(own)) or max(1, int(cpus) // (job.resources.processes or 1))

    def default_cpus(self) -> int:
        """For a job that does not say."""
        return 1


def backend_of(target: Target) -> Backend:
    module, _, name = _PLACES["ssh" if target.is_remote else target.backend].partition(":")
    return getattr(importlib.import_module(module), name)(target)


def refresh(home: Home) -> None:
    """Call this before looking at statuses, as often as you like. It is free if no cluster has a run."""
    targets = {}
    for ticket in open_tickets(home.path):
        with contextlib.suppress(OSError, DamagedRecord):  # as in a home that is another user's
            target = _target_of(ticket)
            targets[target.backend] = target
    for target in targets.values():
        backend_of(target).poll(home)
    if os.path.isdir(unannounced_folder(home.path)):
        from runyard.launch.notices.lost import announce_lost

        announce_lost(home.path)
    with contextlib.suppress(OSError, DamagedRecord):
        if due := next((remote for remote in remote_homes(home.path) if remote.is_due()), None):
            backend_of(due.record().target).poll(home)


@functools.cache
def _target_of(ticket: Ticket) -> Target:
    """Read once, since a watcher refreshes several times a second."""
    return ticket.record.target

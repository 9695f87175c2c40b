"""What has been handed to a scheduler, and what it last said about it. Reading this never calls it."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from runyard.base.files import claim_file, revalidate
from runyard.base.readers import own_readers, restrict
from runyard.spec.target import Target
from runyard.store import records
from runyard.store.records import Record
from runyard.store.run import Attempt, Run

Phase = Literal["pending", "running", "completed", "cancelled", "failed"]


class TicketRecord(Record, kw_only=True):
    """`ticket.json`: one call of sbatch."""

    launcher: str  # it runs only the attempts that were queued under this token
    target: Target
    slots: list[list[int]]  # the runs of each job, by array index
    at_once: int = 1  # of a job's runs
    seconds: float | None = None  # a job's time limit
    cluster: str | None = None
    clusters: str | None = None  # as sbatch's --clusters, where the job is not for the local one
    user: int
    created: float


class Sighting(msgspec.Struct, kw_only=True, frozen=True):
    phase: Phase
    detail: str = ""  # in Slurm's words: why it is pending, or how it ended

    @property
    def is_over(self) -> bool:
        return self.phase not in ("pending", "running")


class Poll(Record, kw_only=True):
    """`poll.json`. Whoever has just asked Slurm replaces it."""

    jobs: dict[int, Sighting] = {}  # by array index
    silence: str = ""  # why the last poll had no answer


@dataclass(frozen=True)
class Ticket:
    home: Path
    number: int

    @property
    def path(self) -> Path:
        return self.home / "tickets" / str(self.number)

    @property
    def script_path(self) -> Path:
        return self.path / "script.sh"

    @property
    def open_path(self) -> Path:
        """Exists until Slurm has finished with all its jobs."""
        return self.home / "tickets" / "open" / str(self.number)

    @functools.cached_property
    def record(self) -> TicketRecord:
        return records.require(self.path / "ticket.json", TicketRecord)

    @property
    def is_array(self) -> bool:
        return len(self.record.slots) > 1

    def slots(self) -> list["Slot"]:
        return [Slot(self, index) for index in range(len(self.record.slots))]

    def job_id(self) -> str | None:
        if (found := records.read(self.path / "job.json", str)) is not None:
            return found
        revalidate(self.path)
        return records.read(self.path / "job.json", str)

    def cluster(self) -> str | None:
        """Where to ask about the job. None is the local cluster."""
        return self.record.clusters and (
            records.read(self.path / "cluster.json", str) or self.record.clusters
        )

    def settle_cluster(self, name: str) -> None:
        """sbatch chooses one of several."""
        records.write(self.path / "cluster.json", name)

    def claim_job_id(self, job_id: str) -> bool:
        """The submitter and the job both try, since either may be first. False if another job has it."""
        if self.job_id() is None:
            claim_file(self.path / "job.json", records.encode(job_id))
        return self.job_id() == job_id

    def poll(self) -> Poll:
        revalidate(f"{self.home}/tickets/{self.number}")
        try:
            status = os.stat(path := f"{self.home}/tickets/{self.number}/poll.json")
        except FileNotFoundError:
            return Poll()
        return _read_poll(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@dataclass(frozen=True)
class Slot:
    """One job: a ticket's only one, or a task of its array."""

    ticket: Ticket
    index: int

    @property
    def runs(self) -> list[int]:
        return self.ticket.record.slots[self.index]

    @property
    def output_path(self) -> Path:
        """What Slurm and the target's set-up lines printed."""
        return self.ticket.path / f"output-{self.index}.txt"

    def job(self) -> str | None:
        """As Slurm's commands take it."""
        job_id = self.ticket.job_id()
        return f"{job_id}_{self.index}" if job_id and self.ticket.is_array else job_id

    def sighting(self) -> Sighting:
        return self.ticket.poll().jobs.get(self.index) or Sighting(phase="pending")

    def attempt_of(self, run: int) -> Attempt | None:
        """The run's newest, unless the run has been removed, or resumed by someone else."""
        try:
            attempt = Run(f"{self.ticket.home}/{run}").latest()
            return attempt if attempt.request().launcher == self.ticket.record.launcher else None
        except (FileNotFoundError, records.DamagedRecord):
            return None

    def attempts(self) -> list[Attempt]:
        return [attempt for run in self.runs if (attempt := self.attempt_of(run))]


def publish(home: Path, tickets: dict[int, TicketRecord]) -> list[Ticket]:
    """Store all of one launcher's tickets, by their reserved numbers."""
    made = [Ticket(home, number) for number in tickets]
    runs = (home / str(run) for record in tickets.values() for slot in record.slots for run in slot)
    readers = set(map(own_readers, runs))
    for ticket in made:
        ticket.path.mkdir()
        if len(readers) == 1:  # else some of the runs are open, and their status needs every ticket
            restrict(ticket.path, *readers)
        records.write(ticket.path / "ticket.json", tickets[ticket.number])
        ticket.open_path.parent.mkdir(exist_ok=True)
        ticket.open_path.touch()
    if made:
        records.write(_index_path(home, made[0].record.launcher), list(tickets))
    return made


def open_tickets(home: Path) -> list[Ticket]:
    try:
        names = os.listdir(home / "tickets" / "open")
    except OSError:
        return []
    return [Ticket(home, number) for number in sorted(int(name) for name in names if name.isdecimal())]


def slot_of(attempt: Attempt) -> Slot | None:
    request = attempt.request()
    if request.target.traits.requeued_by != "scheduler":
        return None
    try:
        return _slots_of(attempt.run.path.parent, request.launcher).get(attempt.run.id)
    except records.DamagedRecord:  # not yet submitted, or imported from another home
        return None


def job_of(attempt: Attempt) -> str | None:
    """Slurm's id for the job that runs the attempt."""
    return slot.job() if (slot := slot_of(attempt)) else None


def _index_path(home: Path, launcher: str) -> Path:
    return home / "tickets" / f"launcher-{launcher}.json"


@functools.lru_cache(maxsize=256)
def _slots_of(home: Path, launcher: str) -> dict[int, Slot]:
    tickets = [Ticket(home, number) for number in records.require(_index_path(home, launcher), list[int])]
    return {run: slot for ticket in tickets for slot in ticket.slots() for run in slot.runs}


@functools.lru_cache(maxsize=256)
def _read_poll(path: str, _stamp: tuple[int, ...]) -> Poll:
    return records.read_if_whole(path, Poll) or Poll()

"""Asks Slurm about all of a home's jobs at once, and ends the runs that it has dropped.

If the controller does not answer, runs keep their last status, and the interval is four times as long.
Another user's job that Slurm does not list keeps its status too.
"""

import contextlib
import functools
import os
import shutil
import time
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from runyard.base.files import revalidate
from runyard.launch.backend.cancel import unmet_need, withdraw, withdraw_for_need, withdraw_unsubmitted
from runyard.launch.nodes.shared_folder import last_beat
from runyard.launch.notices.announce import announce_end
from runyard.launch.slurm import commands
from runyard.launch.slurm.commands import Listed, SlurmError
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.home import Home
from runyard.store.launchers import Launcher
from runyard.store.records import DamagedRecord, Ending
from runyard.store.tickets import Poll, Sighting, Slot, Ticket, open_tickets

_BACK_OFF = 4  # times the interval, after a poll that had no answer
_LISTED_WITHIN_SECONDS = 60.0  # some sites answer squeue from a cache
_FORGOTTEN = Sighting(phase="completed", detail="no longer listed")
_TAIL_BYTES = 2000


def comment_of(ticket: Ticket) -> str:
    """Marks a job, so that it can be found if sbatch never says its id."""
    return f"runyard-{ticket.record.launcher}-{ticket.number}"


def adopt(ticket: Ticket) -> bool:
    """Look for the ticket's job. Returns whether it has one."""
    with contextlib.suppress(SlurmError):
        _adopt(ticket, commands.queue({ticket.record.user}, ticket.cluster()))
    return ticket.job_id() is not None


def poll(home: Home) -> None:
    """At most one squeue in each interval, however many processes watch the home."""
    with contextlib.suppress(OSError, DamagedRecord):  # as in a home that is another user's
        # Each user has their own, since Slurm may hide other users' jobs.
        polled = home.path / "tickets" / f"polled-{os.getuid()}"
        if abs(time.time() - last_beat(polled) / 1e9) < _interval(home) or not shutil.which("squeue"):
            return
        # Only jobs that were submitted before the question can be missed in its answer.
        known = [ticket for ticket in _readable(home) if ticket.job_id() or not _is_being_sent(ticket)]
        by_cluster = defaultdict(list)
        for ticket in known:
            by_cluster[ticket.cluster()].append(ticket)
        for clusters, tickets in by_cluster.items():
            _stamp(polled)
            _ask(home, tickets, clusters)
            _stamp(polled)


def _stamp(path: Path) -> None:
    """With this host's time. A bare touch would take the file server's."""
    path.touch()
    os.utime(path, (time.time(), time.time()))


def _ask(home: Home, tickets: list[Ticket], clusters: str | None) -> None:
    try:
        listed = commands.queue({ticket.record.user for ticket in tickets}, clusters)
    except SlurmError as error:
        for ticket in tickets:
            with contextlib.suppress(PermissionError):
                _store(ticket, replace(ticket.poll(), silence=str(error)))
        return
    by_job: dict[str | None, dict[int | None, Sighting]] = defaultdict(dict)
    for line in listed:
        by_job[line.job_id][line.index] = line.sighting
    local_cluster = functools.cache(lambda: commands.limits().cluster)
    for ticket in tickets:
        with contextlib.suppress(PermissionError):  # another user's
            is_listed = _adopt(ticket, listed)
            # Clusters can share a file system, and then also job ids. Under PrivateData=jobs, another
            # user's job is missing from the answer though it lives.
            if is_listed or (
                ticket.record.user == os.getuid()
                and (clusters or ticket.record.cluster in (None, local_cluster()))
            ):
                _update(home, ticket, by_job[ticket.job_id()])


def _readable(home: Home) -> list[Ticket]:
    return [_once(one) for one in open_tickets(home.path) if os.access(one.path / "ticket.json", os.R_OK)]


@functools.cache
def _once(ticket: Ticket) -> Ticket:
    """The first equal ticket, so that a watcher does not read its record again in every round."""
    return ticket


def _interval(home: Home) -> float:
    waits = (
        ticket.record.target.slurm.poll_interval * (_BACK_OFF if ticket.poll().silence else 1)
        for ticket in _readable(home)
    )
    return min(waits, default=0.0)


def _is_being_sent(ticket: Ticket) -> bool:
    return Launcher(ticket.home, ticket.record.launcher).is_alive()


def _adopt(ticket: Ticket, listed: list[Listed]) -> bool:
    """Whether a job with the ticket's mark is listed."""
    mark, folder = f"|{comment_of(ticket)}", f"{ticket.path}|"

    def is_its(text: str) -> bool:
        """Where the user or the site gave the comment, the job's folder has to do."""
        return text.endswith(mark) or (text.startswith(folder) and not text.startswith(f"{folder}runyard-"))

    if found := next((line for line in listed if is_its(line.folder_and_comment)), None):
        ticket.claim_job_id(found.job_id)
    return found is not None


def _update(home: Home, ticket: Ticket, seen: dict[int | None, Sighting]) -> None:
    before = ticket.poll().jobs
    if not (seen or before) and time.time() - ticket.record.created < _LISTED_WITHIN_SECONDS:
        return
    jobs = {}
    for slot in ticket.slots():
        if (earlier := before.get(slot.index)) is not None and earlier.is_over:
            jobs[slot.index] = earlier
            continue
        if (sighting := seen.get(slot.index)) is None:
            has_run = ticket.is_array and slot.output_path.exists()
            sighting = _FORGOTTEN if has_run else seen.get(None, _FORGOTTEN)
        if sighting.is_over:
            _settle(home, slot, sighting)
        jobs[slot.index] = sighting
    _store(ticket, Poll(jobs=jobs))
    for slot in ticket.slots():
        if jobs[slot.index].is_over and jobs[slot.index] != before.get(slot.index):
            for attempt in slot.attempts():  # it may be lost, or its node may have had no network
                announce_end(attempt.run, is_second_try=True)
    if all(sighting.is_over for sighting in jobs.values()):
        ticket.open_path.unlink(missing_ok=True)


def _store(ticket: Ticket, news: Poll) -> None:
    if news != ticket.poll():
        records.write(ticket.path / "poll.json", news)


def _settle(home: Home, slot: Slot, sighting: Sighting) -> None:
    """End the attempts that a job which is over never started."""
    for attempt in slot.attempts():
        revalidate(attempt.folder)
        if attempt.start() is not None:
            continue
        if problem := unmet_need(home, attempt.run.record()):
            withdraw_for_need(attempt, problem)
        elif (job := slot.job()) is None:
            withdraw_unsubmitted(attempt, "its launcher ended first")
        else:
            withdraw(attempt, *_never_started(slot, job, sighting))


def _never_started(slot: Slot, job: str, sighting: Sighting) -> tuple[Ending, str]:
    if sighting.phase == "cancelled":
        return "cancelled", f"Slurm job {job} was cancelled"
    reason = f"Slurm job {job} is {sighting.detail}, and did not start it"
    if "BadConstraints" in sighting.detail:
        return "failed", f"{reason}: no node of the partition has the resources or features that it asks for"
    if not slot.output_path.exists():
        if sighting.phase == "completed":  # a cancelled task of an array leaves no trace
            return "interrupted", reason
        if sighting.detail.startswith(("DEADLINE", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED")):
            return "failed", reason
        return "failed", f"{reason} or write any output. Can the nodes write to {slot.ticket.home}?"
    said = last_words(slot.output_path)
    return "failed", f"{reason}{f': {said}' if said else ''}. See {slot.output_path}"


def last_words(path: os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        lines = Secrets.from_environment().scrub(file.read().decode(errors="replace")).strip().splitlines()
    return "; ".join(lines[-2:])[-400:]

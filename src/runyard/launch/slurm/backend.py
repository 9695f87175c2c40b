"""Submits runs to Slurm, and withdraws, cancels and requeues them.

If sbatch fails, Slurm may have accepted the job all the same, so it is looked for and never submitted again.
Should a job that was not found start after all, it runs nothing.
"""

import functools
import os
import re
import shlex
import shutil
import time
from collections import defaultdict
from typing import TYPE_CHECKING

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import write_atomic
from runyard.base.units import count
from runyard.launch.backend import wait
from runyard.launch.backend.cancel import unmet_need, withdraw_unsubmitted
from runyard.launch.backend.interface import Backend, Handover, Listener
from runyard.launch.slurm import commands, script
from runyard.launch.slurm.commands import SlurmError
from runyard.launch.slurm.options import Shape, check_options
from runyard.launch.slurm.poll import adopt, comment_of, poll
from runyard.launch.slurm.script import Family, Member, Order
from runyard.spec.job import Job
from runyard.spec.sbatch import Options
from runyard.store import tickets
from runyard.store.home import Home
from runyard.store.launchers import beat
from runyard.store.records import RunRecord
from runyard.store.run import Run
from runyard.store.status import LIVE, attempt_state, state_of
from runyard.store.sweeps import Sweep
from runyard.store.tickets import Slot, Ticket, TicketRecord, slot_of

if TYPE_CHECKING:
    from runyard.plan.planner import Group

# What a job that submits others has from its own allocation, and would mislead their srun.
_OF_AN_ALLOCATION = re.compile(r"SLURM_(?!CONF|CLUSTERS|JWT)\w+|SLURMD_\w+|SRUN_\w+")
# sbatch prefers its variables to the script's lines. These are the ones not named after their option.
_VARIABLES = {"time": "TIMELIMIT", "array": "ARRAY_INX", "mem": "MEM_PER_NODE"}


class SlurmBackend(Backend):
    def check(self, job: Job) -> None:
        if (options := (job.resources.launcher, *job.sbatch)) not in self._checked:
            check_options(self.target, job)
            self._checked.add(options)
        if self._obstacle is not None:
            raise UserError(self._obstacle)

    @functools.cached_property
    def _checked(self) -> set[tuple[str | None, ...]]:
        return set()

    @functools.cached_property
    def _obstacle(self) -> str | None:
        if "\\" in (home := str(Home.find().path)) or not home.isprintable():
            return (
                f"Slurm cannot write under {home!r}, since its file names cannot hold a backslash or a "
                "control character. Set RUNYARD_HOME to another folder."
            )
        if shutil.which("sbatch") is None:
            return "sbatch is not on the PATH. Submit from the cluster's login node, or add: --on local"
        return None

    def render(self, groups: list["Group"]) -> str:
        for group in groups:
            check_options(self.target, group.jobs[0])
        home, has_sweep = Home.find(), any(group.is_sweep for group in groups)
        size = commands.limits(_clusters()).array_size if has_sweep else 1
        orders = []
        for group in groups:
            sweep = group.blueprint.file.sweep
            rules = (sweep.parallel, sweep.method == "bayes") if sweep else ()
            family = Family(group.name, [Member(*pair) for pair in enumerate(group.jobs)], *rules)
            orders += script.orders_for(family, self.target, size)
        numbered = enumerate(orders, start=home.next_ticket())
        return "\n".join(script.render(order, self.target, Ticket(home.path, at)) for at, order in numbered)

    def submit(self, handover: Handover) -> None:
        home, launcher = handover.home, handover.launcher
        found = {attempt.run.id: attempt.run.record() for attempt in handover.attempts}
        limits = commands.limits(_clusters()) if found else commands.Limits()
        orders = [
            order
            for family in _families(home, found)
            for order in script.orders_for(family, self.target, limits.array_size)
        ]
        described = [self._record(order, launcher.token, limits) for order in orders]
        made = tickets.publish(
            home.path, dict(zip(home.reserve_tickets(len(orders)), described, strict=True))
        )
        last_of_chain: dict[int, str | None] = {}  # by order: its job, or if refused, the one that it follows
        for order, ticket in zip(orders, made, strict=True):
            before = last_of_chain.get(id(order.follows))
            job_id = self._send(handover, order, ticket, found[order.slots[0][0]], before)
            last_of_chain[id(order)] = job_id or before
            beat(launcher.path)
        launcher.retire()

    def follow(self, handover: Handover, listener: Listener) -> int | None:
        return wait.follow(handover.home, handover.runs, listener)

    def poll(self, home: Home) -> None:
        poll(home)

    def cancel(self, runs: list[Run]) -> None:
        idle = [
            slot
            for slot in _slots_of(runs)
            if not any(attempt_state(attempt).status in LIVE for attempt in slot.attempts())
        ]
        try:
            for cluster in {slot.ticket.cluster() for slot in idle}:
                there = [slot for slot in idle if slot.ticket.cluster() == cluster]
                if jobs := _jobs_of([slot for slot in there if not slot.sighting().is_over]):
                    commands.cancel(jobs, *commands.on_cluster(cluster))
        except SlurmError as error:
            notice(f"warning: {error}. The jobs stay in Slurm's queue, and will end as soon as they start.")

    def requeue(self, runs: list[Run]) -> None:
        commands.requeue([job for slot in _slots_of(runs) if (job := slot.job())])

    def threads_for(self, job: Job, trials: int, parallel: int | None) -> int | None:
        """Where the site decides on the CPUs, the job counts them when it starts."""
        shape = Shape.of(job, self.target)
        if "OMP_NUM_THREADS" not in job.env and (shape.cpus is None or shape.is_script):
            return None
        return super().threads_for(job, trials, parallel)

    def default_cpus(self) -> int:
        return self.target.slurm.cpus or 1

    def _record(self, order: Order, token: str, limits: commands.Limits) -> TicketRecord:
        return TicketRecord(
            launcher=token,
            target=self.target,
            slots=order.slots,
            at_once=order.at_once,
            seconds=order.seconds,
            cluster=limits.cluster,
            clusters=dict(order.shape.options).get("clusters") or _clusters(),
            user=os.getuid(),
            created=time.time(),
        )

    def _send(
        self, handover: Handover, order: Order, ticket: Ticket, first: RunRecord, before: str | None
    ) -> str | None:
        """Returns the job's id, or None if its runs have been withdrawn."""
        if problem := unmet_need(handover.home, first):
            _withdraw_all(ticket, problem.reason)
            return None
        write_atomic(ticket.script_path, script.render(order, self.target, ticket).encode())
        written = script.options_for(order, self.target, ticket)
        options = [] if "comment" in written else [f"--comment={comment_of(ticket)}"]
        if after := [*_dependencies(handover.home, first), *([f"afterany:{before}"] if before else [])]:
            after += filter(None, [written.get("dependency")])
            options += [f"--dependency={','.join(after)}", "--kill-on-invalid-dep=yes"]
        try:
            job, cluster = commands.submit(ticket.script_path, options, _environment(handover, written))
            if cluster and ticket.record.clusters:
                ticket.settle_cluster(cluster)
            ticket.claim_job_id(job)
        except SlurmError as error:
            _after_failure(ticket, handover.secrets.scrub(str(error)))
        if (job_id := ticket.job_id()) is not None:
            runs = count(sum(map(len, order.slots)), "run")
            notice(f"Slurm job {job_id}: {runs}, from {shlex.quote(str(ticket.script_path))}")
        return job_id


def _clusters() -> str | None:
    """Where sbatch sends jobs, if not to the local cluster. squeue does not read the second variable."""
    return os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS") or None


def _after_failure(ticket: Ticket, message: str) -> None:
    """sbatch can fail after the job was accepted, so it is never called again.

    If the job cannot be found, withdrawing the runs takes the claims that it would need to start them.
    """
    if adopt(ticket):
        notice(f"warning: {message}. Slurm accepted the job nevertheless.")
    else:
        notice(f"error: {message}")
        _withdraw_all(ticket, message)


def _withdraw_all(ticket: Ticket, reason: str) -> None:
    attempts = [attempt for slot in ticket.slots() for attempt in slot.attempts()]
    if all([withdraw_unsubmitted(attempt, reason) for attempt in attempts]):  # noqa: C419
        ticket.open_path.unlink(missing_ok=True)


def _families(home: Home, found: dict[int, RunRecord]) -> list[Family]:
    """Oldest first, which puts each after those that it needs."""
    members: dict[Sweep | int, list[Member]] = defaultdict(list)
    for number, record in sorted(found.items()):
        key = Sweep(home.path, record.trial.sweep) if record.trial else number
        members[key].append(Member(number, record.job, _needed_by(record)))
    families = []
    for key, runs in members.items():
        if isinstance(key, Sweep) and key.exists():
            rules = key.record()
            families.append(Family(rules.name, runs, rules.parallel, rules.method == "bayes"))
        else:
            families.append(Family(runs[0].job.name, runs))
    return families


def _needed_by(record: RunRecord) -> frozenset[int]:
    return frozenset(number for numbers in record.needs.values() for number in numbers)


def _dependencies(home: Home, record: RunRecord) -> list[str]:
    """A job fails if any of its runs does, so where it holds others too, the dependant checks for itself."""
    needed = _needed_by(record)
    slots = _slots_of([run for run in home.existing(sorted(needed)) if state_of(run).status in LIVE])
    whole = [slot for slot in slots if needed.issuperset(slot.runs)]
    kinds = {"afterok": whole, "afterany": [slot for slot in slots if not needed.issuperset(slot.runs)]}
    return [":".join([kind, *jobs]) for kind, found in kinds.items() if (jobs := _jobs_of(found))]


def _slots_of(runs: list[Run]) -> list[Slot]:
    return list(dict.fromkeys(slot for run in runs if (slot := slot_of(run.latest()))))


def _jobs_of(slots: list[Slot]) -> list[str]:
    """With a whole array as one."""
    by_ticket = defaultdict(list)
    for slot in slots:
        by_ticket[slot.ticket].append(slot)
    jobs: list[str | None] = []
    for ticket, found in by_ticket.items():
        jobs += [ticket.job_id()] if len(found) == len(ticket.record.slots) else map(Slot.job, found)
    return [job for job in jobs if job]


def _environment(handover: Handover, options: Options) -> dict[str, str]:
    """What the job inherits. Secrets travel only here."""
    overruled = {f"SBATCH_{_VARIABLES.get(name, name.upper().replace('-', '_'))}" for name in options}
    overruled |= {"SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_WAIT", "SBATCH_REQUEUE", "SBATCH_NO_REQUEUE"}
    if "clusters" in options:
        overruled.add("SLURM_CLUSTERS")
    if "cpus-per-task" in options:
        overruled.add("SBATCH_CPUS_PER_GPU")
    if any(name.startswith("mem") for name in options):
        overruled |= {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}
    overruled.add("CUDA_VISIBLE_DEVICES")  # the submitting host's
    is_inside_a_job = "SLURM_JOB_ID" in os.environ
    return {
        name: value
        for name, value in handover.cluster_env.items()
        if name not in overruled and not (is_inside_a_job and _OF_AN_ALLOCATION.fullmatch(name))
    }

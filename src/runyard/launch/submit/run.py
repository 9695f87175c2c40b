"""From pending jobs to queued runs and sweeps. Everything that can be refused is, before any run is made."""

import dataclasses
import functools
import graphlib
import re
import shutil
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import write_atomic
from runyard.base.storage import shown
from runyard.base.units import count
from runyard.launch.job.own_recipe import own_recipe_jobs
from runyard.launch.job.prepare import model_dir_of
from runyard.launch.submit.pending import CheckedJobs, PendingJobs
from runyard.launch.submit.reuse import EarlierRuns, Role
from runyard.launch.submit.submission import Submission
from runyard.plan.planner import Invocation, Plan, make_plan
from runyard.store import checkpoints
from runyard.store.home import Home
from runyard.store.pins import Pins
from runyard.store.records import RunRecord
from runyard.store.run import Run
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Halving, Sweep, SweepRecord

_FETCHED = "fetched"  # in a run's folder: the files of settings that its job named by URL
_Needs = dict[str, list[PendingJobs | int]]


def submit(
    submission: Submission, in_order: list[PendingJobs], *, in_place: bool = False
) -> list[CheckedJobs]:
    """Each entry must come after those that it needs. Returns what the checks found for each."""
    model_dirs = Counter(model_dir_of(job) for pending in in_order for job in pending.group.jobs)
    if shared := [folder for folder, jobs in model_dirs.items() if folder and jobs > 1]:
        raise UserError(f"several jobs would write to {shared[0]}; give each its own train.model_dir.")
    all_checked = [pending.check(submission, in_place=in_place) for pending in in_order]
    submission.launcher()
    needs = (need for pending in in_order for found in pending.needs.values() for need in found)
    maker = RunMaker(submission, {need for need in needs if isinstance(need, PendingJobs)})
    for checked in all_checked:
        maker.submit(checked)
    return all_checked


class RunMaker:
    """Gives checked jobs their runs, new or reused, and remembers them for the jobs that need them."""

    def __init__(self, submission: Submission, needed: Collection[PendingJobs] = ()) -> None:
        self._submission = submission
        self._needed = needed
        self._earlier = EarlierRuns(submission.home)
        self._runs_of: dict[PendingJobs, list[Run]] = {}

    def submit(self, checked: CheckedJobs) -> None:
        self._submit_prerequisites(checked)
        records = checked.records(self._runs_of)
        is_sweep, reuses = checked.pending.group.is_sweep, checked.pending.reuses
        role: Role = "implied" if checked.pending.is_implied else "trial"
        role = "need" if checked.pending in self._needed else role
        take = functools.partial(self._earlier.take, role=role, or_live=not is_sweep)
        reused = [take(record) if reuses else None for record in records]
        _report_reuse([run for run in reused if run], is_sweep)
        self._submission.watch(run for run in reused if run and state_of(run).status in LIVE)
        sweep = (self._submission.create_sweep(), _sweep_record(checked)) if is_sweep else None
        self._make_runs(checked, records, reused, sweep)

    def add_trials(self, checked: CheckedJobs, sweep: Sweep, earlier: SweepRecord, kept: list[int]) -> None:
        """Enlarge a sweep. `kept` are its runs so far."""
        self._submit_prerequisites(checked)
        records = checked.records(self._runs_of, first_slot=len(kept))
        rules = replace(
            _sweep_record(checked),
            version=earlier.version + 1,
            name=earlier.name,
            created=earlier.created,
            runs=kept,
        )
        self._make_runs(checked, records, [None] * len(records), (sweep, rules))

    def _submit_prerequisites(self, checked: CheckedJobs) -> None:
        for first in dict.fromkeys(filter(None, checked.prerequisites)):
            # Another job of this submission may have just started, or taken, the same run.
            wanted = first.records(self._runs_of)[0].identity
            if equal := [run for run in self._submission.runs if run.record().identity == wanted]:
                self._runs_of[first.pending] = equal[:1]
            else:
                self.submit(first)

    def _make_runs(
        self,
        checked: CheckedJobs,
        records: list[RunRecord],
        reused: list[Run | None],
        sweep: tuple[Sweep, SweepRecord] | None,
    ) -> None:
        submission, pending = self._submission, checked.pending
        fresh = iter(submission.home.reserve_runs(reused.count(None)))
        numbers = [next(fresh) if run is None else run.id for run in reused]
        trials, parallel = 1, None
        if sweep is not None:  # before its runs, so that `resume` can make those that a kill cuts off
            folder, rules = sweep
            folder.publish(replace(rules, runs=rules.runs + numbers))
            trials, parallel = len(rules.runs) + len(records), rules.parallel
            records = [
                replace(item, trial=replace(item.trial, sweep=folder.number))
                for item in records
                if item.trial
            ]
        pins = {number: reads.pins for number, reads in zip(numbers, checked.reads, strict=True)}
        fill = functools.partial(_fill, submission.home, pending, pins)
        wanted = [
            (
                replace(record, id=number, created=time.time()),
                pending.inherited.threads or submission.threads_for(job, trials, parallel),
            )
            for record, run, number, job in zip(records, reused, numbers, checked.jobs, strict=True)
            if run is None
        ]
        made = iter(submission.create_all(wanted, checked.patch, fill))
        self._runs_of[pending] = [run or next(made) for run in reused]
        submission.add_runs(self._runs_of[pending])


def _fill(home: Home, pending: PendingJobs, pins: dict[int, Pins], number: int, folder: Path) -> None:
    """What a new run's folder holds besides its records."""
    inherited = pending.inherited
    pins[number].keep_in(folder)
    if inherited.checkpoint is not None:
        checkpoints.inherit(inherited.checkpoint, folder)
    parent = inherited.parent and home.numbered(inherited.parent.id)
    if parent and (parent.path / _FETCHED).is_dir():
        shutil.copytree(parent.path / _FETCHED, folder / _FETCHED)
    for url, text in ((pending.group.blueprint.draft.original or {}).get("fetched") or {}).items():
        name = re.sub(r"[^\w.-]", "_", shown(url).rpartition("/")[2]).strip(".")[-100:] or "config"
        (folder / _FETCHED).mkdir(exist_ok=True)
        write_atomic(folder / _FETCHED / name, text.encode())


def _sweep_record(checked: CheckedJobs) -> SweepRecord:
    pending = checked.pending
    blueprint, settings = pending.group.blueprint, pending.group.blueprint.file.sweep
    assert settings is not None
    halving = settings.early_stop
    return SweepRecord(
        name=pending.name,
        created=time.time(),
        keys=list(blueprint.parameters),
        early_stop=Halving(**halving.model_dump(exclude={"method"})) if halving else None,
        runs=[],
        blueprint=blueprint.to_json(),
        code=checked.code,
        file=pending.file,
        goal=settings.settled_goal,
        **settings.model_dump(include={"method", "metric", "at", "target", "parallel"}),
    )


def _report_reuse(runs: list[Run], is_sweep: bool) -> None:
    if runs:
        listed = ", ".join(str(run.id) for run in runs[:10]) + (", ..." if len(runs) > 10 else "")
        notice(
            f"Skipping {count(len(runs), 'job')} that already succeeded with the same settings, code, "
            f"packages and inputs (run {listed}).{' --again repeats them.' if is_sweep else ''}"
        )


def pending_in_order(submission: Submission, plan: Plan, *, again: bool) -> list[PendingJobs]:
    """The plan's jobs and those of the job files that it needs, each after all that it needs."""
    by_file: dict[Path | None, list[PendingJobs]] = {}
    needs_of: dict[PendingJobs, _Needs] = {}

    def add(plan: Plan, *, is_needed: bool) -> None:
        check_complete(plan)
        file = str(plan.file) if plan.file else None
        siblings = [
            PendingJobs(group, file, reuses=is_needed or (group.is_sweep and not again))
            for group in plan.groups
        ]
        by_file[plan.file] = siblings
        for pending in siblings:
            needs_of[pending] = {name: find(name, pending, siblings) for name in pending.group.jobs[0].needs}

    def find(name: str, pending: PendingJobs, siblings: list[PendingJobs]) -> list[PendingJobs | int]:
        """Another job of the same file, else a job file, else runs of the home."""
        if named := [other for other in siblings if other.name == name]:
            return [*named]
        if (file := (pending.group.blueprint.draft.directory / name).absolute()).is_file():
            if file not in by_file:
                needed = make_plan(Invocation(str(file)), own_recipe_jobs(submission.secrets))
                submission.secrets.values |= needed.secrets.values
                add(needed, is_needed=True)
            return [*by_file[file]]
        try:
            return [run.id for run in submission.home.select([name])]
        except UserError as error:
            problem = (
                f"{pending.name} needs '{name}', which is not a job in the same file, a job file or a run"
            )
            raise UserError(f"{problem}: {error}") from None

    add(plan, is_needed=False)
    return _linked({pending: needs_of[pending] for siblings in by_file.values() for pending in siblings})


def _linked(needs_of: dict[PendingJobs, _Needs]) -> list[PendingJobs]:
    """Copies that hold their needs, each after all that it needs."""
    graph = {
        pending: [need for found in needs.values() for need in found if isinstance(need, PendingJobs)]
        for pending, needs in needs_of.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        circle = " -> ".join(pending.name for pending in error.args[1])
        raise UserError(f"these jobs need each other: {circle}.") from None
    copies: dict[PendingJobs, PendingJobs] = {}
    for pending in order:
        needs = {
            name: [need if isinstance(need, int) else copies[need] for need in found]
            for name, found in needs_of[pending].items()
        }
        copies[pending] = dataclasses.replace(pending, needs=needs)
    return list(copies.values())


def check_complete(plan: Plan) -> None:
    if plan.missing:
        raise UserError(
            "this job cannot run yet. It needs:" + "".join(f"\n  {item}" for item in plan.missing)
        )

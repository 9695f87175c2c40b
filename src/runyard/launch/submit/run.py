"""From batches to queued runs and sweeps. Everything that can be refused is, before any run is made."""

import functools
import graphlib
import re
import shutil
import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import write_atomic
from runyard.base.storage import shown
from runyard.base.units import count
from runyard.launch.job.own_recipe import own_recipe_jobs
from runyard.launch.job.prepare import model_dir_of
from runyard.launch.submit.pending import PendingJobs
from runyard.launch.submit.reuse import EarlierRuns
from runyard.launch.submit.submission import Submission
from runyard.plan.planner import Invocation, Plan, make_plan
from runyard.store import checkpoints
from runyard.store.home import Home
from runyard.store.records import RunRecord
from runyard.store.run import Run
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Halving, Sweep, SweepRecord

_FETCHED = "fetched"  # in a run's folder: the files of settings that its job named by URL


def submit(submission: Submission, batches: list[PendingJobs], *, in_place: bool = False) -> None:
    """Each batch must come after those that it needs."""
    model_dirs = Counter(model_dir_of(job) for batch in batches for job in batch.group.jobs)
    if shared := [folder for folder, jobs in model_dirs.items() if folder and jobs > 1]:
        raise UserError(f"several jobs would write to {shared[0]}; give each its own train.model_dir.")
    for batch in batches:
        batch.check(submission, in_place=in_place)
    submission.launcher()
    earlier = EarlierRuns(submission.home)
    for batch in batches:
        _submit_checked(submission, batch, earlier)


def _submit_checked(submission: Submission, batch: PendingJobs, earlier: EarlierRuns) -> None:
    _submit_prerequisites(submission, batch, earlier)
    records = batch.records()
    is_sweep = batch.group.is_sweep
    reused = [earlier.take(record, or_live=not is_sweep) if batch.reuses else None for record in records]
    _report_reuse([run for run in reused if run], is_sweep)
    submission.watched += [run for run in reused if run and state_of(run).status in LIVE]
    if is_sweep:
        submission.sweeps.append(submission.home.create_sweep())
    sweep = (submission.sweeps[-1], _sweep_record(batch)) if is_sweep else None
    _make_runs(submission, batch, records, reused, sweep)


def _submit_prerequisites(submission: Submission, batch: PendingJobs, earlier: EarlierRuns) -> None:
    for first in dict.fromkeys(filter(None, batch.prerequisites)):
        # Another job of this submission may have just started, or taken, the same run.
        wanted = first.records()[0].identity
        first.runs = [run for run in submission.runs if run.record().identity == wanted][:1]
        if not first.runs:
            _submit_checked(submission, first, earlier)


def add_trials(
    submission: Submission, batch: PendingJobs, sweep: Sweep, earlier: SweepRecord, kept: list[int]
) -> None:
    """Enlarge a sweep by a checked batch. `kept` are its runs so far."""
    _submit_prerequisites(submission, batch, EarlierRuns(submission.home))
    records = batch.records(first_slot=len(kept))
    rules = replace(
        _sweep_record(batch),
        version=earlier.version + 1,
        name=earlier.name,
        created=earlier.created,
        runs=kept,
    )
    _make_runs(submission, batch, records, [None] * len(records), (sweep, rules))


def _make_runs(
    submission: Submission,
    batch: PendingJobs,
    records: list[RunRecord],
    reused: list[Run | None],
    sweep: tuple[Sweep, SweepRecord] | None,
) -> None:
    fresh = iter(submission.home.reserve_runs(reused.count(None)))
    numbers = [next(fresh) if run is None else run.id for run in reused]
    trials, parallel = 1, None
    if sweep is not None:  # before its runs, so that `resume` can make those that a kill cuts off
        folder, rules = sweep
        folder.publish(replace(rules, runs=rules.runs + numbers))
        trials, parallel = len(rules.runs) + len(records), rules.parallel
        records = [
            replace(item, trial=replace(item.trial, sweep=folder.number)) for item in records if item.trial
        ]
    fill = functools.partial(_fill, submission.home, batch)
    wanted = [
        (
            replace(record, id=number, created=time.time()),
            batch.inherited.threads or submission.threads_for(job, trials, parallel),
        )
        for record, run, number, job in zip(records, reused, numbers, batch.jobs, strict=True)
        if run is None
    ]
    made = iter(submission.create_all(wanted, batch.patch, fill))
    batch.runs += [run or next(made) for run in reused]
    submission.runs += batch.runs


def _fill(home: Home, batch: PendingJobs, folder: Path) -> None:
    """What a new run's folder holds besides its records."""
    inherited = batch.inherited
    if inherited.checkpoint is not None:
        checkpoints.inherit(inherited.checkpoint, folder)
    parent = inherited.parent and home.numbered(inherited.parent.id)
    if parent and (parent.path / _FETCHED).is_dir():
        shutil.copytree(parent.path / _FETCHED, folder / _FETCHED)
    for url, text in ((batch.group.blueprint.draft.original or {}).get("fetched") or {}).items():
        name = re.sub(r"[^\w.-]", "_", shown(url).rpartition("/")[2]).strip(".")[-100:] or "config"
        (folder / _FETCHED).mkdir(exist_ok=True)
        write_atomic(folder / _FETCHED / name, text.encode())


def _sweep_record(batch: PendingJobs) -> SweepRecord:
    blueprint, settings = batch.group.blueprint, batch.group.blueprint.file.sweep
    assert settings is not None
    halving = settings.early_stop
    return SweepRecord(
        name=batch.name,
        created=time.time(),
        keys=list(blueprint.parameters),
        early_stop=Halving(**halving.model_dump(exclude={"method"})) if halving else None,
        runs=[],
        blueprint=blueprint.to_json(),
        code=batch.code,
        file=batch.file,
        **settings.model_dump(include={"method", "metric", "goal", "target", "parallel"}),
    )


def _report_reuse(runs: list[Run], is_sweep: bool) -> None:
    if runs:
        listed = ", ".join(str(run.id) for run in runs[:10]) + (", ..." if len(runs) > 10 else "")
        notice(
            f"Skipping {count(len(runs), 'job')} that already succeeded with the same settings, code and "
            f"data (run {listed}).{' --again repeats them.' if is_sweep else ''}"
        )


def batches_in_order(submission: Submission, plan: Plan, *, again: bool) -> list[PendingJobs]:
    """The plan's batches and those of the job files that it needs, each after all that it needs."""
    by_file: dict[Path | None, list[PendingJobs]] = {}

    def add(plan: Plan, *, is_needed: bool) -> None:
        check_complete(plan)
        file = str(plan.file) if plan.file else None
        batches = [
            PendingJobs(group, file, reuses=is_needed or (group.is_sweep and not again))
            for group in plan.groups
        ]
        by_file[plan.file] = batches
        for batch in batches:
            batch.needs = {name: find(name, batch, batches) for name in batch.group.jobs[0].needs}

    def find(name: str, batch: PendingJobs, siblings: list[PendingJobs]) -> list[PendingJobs | int]:
        """Another job of the same file, else a job file, else runs of the home."""
        if named := [other for other in siblings if other.name == name]:
            return [*named]
        if (file := (batch.group.blueprint.draft.directory / name).absolute()).is_file():
            if file not in by_file:
                needed = make_plan(Invocation(str(file)), own_recipe_jobs(submission.secrets))
                submission.secrets.values |= needed.secrets.values
                add(needed, is_needed=True)
            return [*by_file[file]]
        try:
            return [run.id for run in submission.home.select([name])]
        except UserError as error:
            problem = f"{batch.name} needs '{name}', which is no job of its file, no job file and no run"
            raise UserError(f"{problem}: {error}") from None

    add(plan, is_needed=False)
    graph = {
        batch: [need for needs in batch.needs.values() for need in needs if isinstance(need, PendingJobs)]
        for batches in by_file.values()
        for batch in batches
    }
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        circle = " -> ".join(batch.name for batch in error.args[1])
        raise UserError(f"these jobs need each other: {circle}.") from None


def check_complete(plan: Plan) -> None:
    if plan.missing:
        raise UserError("this cannot run yet. It needs:" + "".join(f"\n  {item}" for item in plan.missing))

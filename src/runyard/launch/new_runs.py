"""From a plan to queued runs and sweeps. Everything that can be refused is, before any run is made."""

import functools
import graphlib
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.units import count
from runyard.base.version import VERSION
from runyard.launch.machine import this_machine
from runyard.launch.own_recipe import own_recipe_jobs
from runyard.launch.preparation import (
    check_runnable,
    model_dir_of,
    needs_code,
    recipe_data,
    with_starting_run,
)
from runyard.launch.reuse import EarlierRuns, identity
from runyard.launch.submission import Submission
from runyard.plan.planner import Group, Invocation, Plan, make_plan
from runyard.spec.values import plain, without
from runyard.store.records import Code, RunRecord, Trial
from runyard.store.run import Run
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Halving, Sweep, SweepRecord


@dataclass(eq=False)
class Batch:
    """A group's jobs, checked, as records that have no numbers yet."""

    group: Group
    file: Path | None
    reuses: bool  # whether an equal run that succeeded stands in for a new one
    records: list[RunRecord] = field(default_factory=list)
    patch: str = ""
    needs: dict[str, list["Batch | Run"]] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    @property
    def name(self) -> str:
        """What `needs` and listings call the group."""
        blueprint = self.group.blueprint
        if not self.group.is_sweep:
            return self.group.jobs[0].name
        name = blueprint.file.name
        return name if name and "{" not in name else blueprint.draft.default_name


class RunMaker:
    def __init__(self, submission: Submission, *, again: bool = False, in_place: bool = False) -> None:
        self._submission = submission
        self._home = submission.home
        self._earlier = EarlierRuns(self._home)
        self._again = again
        self._in_place = in_place
        self._model_dirs: set[str] = set()
        self._by_file: dict[Path, list[Batch]] = {}

    def submit(self, plan: Plan) -> None:
        batches = self._batches(plan, needed=False)
        everything = [*batches, *(batch for found in self._by_file.values() for batch in found)]
        graph = {
            batch: [need for needs in batch.needs.values() for need in needs if isinstance(need, Batch)]
            for batch in everything
        }
        try:
            ordered = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            raise UserError(
                f"these jobs need each other: {' -> '.join(batch.name for batch in error.args[1])}."
            ) from None
        for batch in ordered:
            self.check(batch)
        self._submission.launcher()
        for batch in ordered:
            self._create(batch)

    def check(self, batch: Batch, code: Code | None = None, code_of: Run | None = None) -> None:
        """Fill in the batch's records. Without `code`, today's is taken."""
        submission = self._submission
        jobs = [with_starting_run(job, self._home) for job in batch.group.jobs]
        for job in jobs:
            check_runnable(job, submission.secrets)
            if (model_dir := model_dir_of(job)) in self._model_dirs:
                raise UserError(
                    f"several jobs would write to {model_dir}; give each its own train.model_dir."
                )
            self._model_dirs.update(filter(None, [model_dir]))
        data = recipe_data(jobs, submission.secrets, code_of=code_of) if jobs[0].recipe else None
        if code is None and needs_code(jobs[0]):
            captured = submission.capture(jobs[0], batch.file, in_place=self._in_place)
            code, batch.patch = captured.code, captured.patch
        for slot, job in enumerate(jobs):
            found = data[slot] if data else submission.fingerprints.of_command(job, code)
            file = str(batch.file) if batch.file else None
            batch.records.append(RunRecord(id=0, created=0, job=job, code=code, data=found, file=file))

    def add_trials(
        self, batch: Batch, sweep: Sweep, earlier: SweepRecord, needs: dict[str, list[int]], kept: list[int]
    ) -> None:
        """Enlarge a sweep: `kept` are its runs so far."""
        records = self._identified(batch, needs, first_slot=len(kept))
        version = msgspec.structs.replace(
            self._sweep_record(batch),
            version=earlier.version + 1,
            name=earlier.name,
            created=earlier.created,
            runs=kept,
        )
        self._make_runs(batch, records, [None] * len(records), (sweep, version))

    def _batches(self, plan: Plan, needed: bool) -> list[Batch]:
        if plan.missing:
            raise UserError(
                "this cannot run yet. It needs:" + "".join(f"\n  {item}" for item in plan.missing)
            )
        batches = [
            Batch(group, plan.file, reuses=needed or (group.is_sweep and not self._again))
            for group in plan.groups
        ]
        if plan.file is not None:
            self._by_file[plan.file] = batches
        for batch in batches:
            batch.needs = {name: self._need(name, batch, batches) for name in batch.group.jobs[0].needs}
        return batches

    def _need(self, name: str, batch: Batch, siblings: list[Batch]) -> list[Batch | Run]:
        """Another job of the same file, else a job file, else runs of the home."""
        if named := [other for other in siblings if other.name == name]:
            return [*named]
        file = (batch.group.blueprint.draft.directory / name).absolute()
        if file.is_file():
            if file not in self._by_file:
                secrets = self._submission.secrets
                plan = make_plan(Invocation(str(file)), own_recipe_jobs(secrets))
                secrets.values |= plan.secrets.values
                self._batches(plan, needed=True)
            return [*self._by_file[file]]
        try:
            return [*self._home.select([name])]
        except UserError as error:
            raise UserError(
                f"{batch.name} needs '{name}', which is no job of its file, no job file and no run: {error}"
            ) from None

    def _create(self, batch: Batch) -> None:
        needs = {
            name: [run.id for need in found for run in (need.runs if isinstance(need, Batch) else [need])]
            for name, found in batch.needs.items()
        }
        records = self._identified(batch, needs, first_slot=0)
        reused = [
            self._earlier.take(record, or_live=not batch.group.is_sweep) if batch.reuses else None
            for record in records
        ]
        self._submission.watched += [run for run in reused if run and state_of(run).status in LIVE]
        if numbers := [str(run.id) for run in reused if run is not None]:
            shown = ", ".join(numbers[:10]) + (", ..." if len(numbers) > 10 else "")
            how = " --again repeats them." if batch.group.is_sweep else ""
            notice(
                f"Skipping {count(len(numbers), 'job')} that already succeeded with the same "
                f"settings, code and data (run {shown}).{how}"
            )
        if not batch.group.is_sweep:
            self._make_runs(batch, records, reused, None)
            return
        self._submission.sweeps.append(sweep := self._home.create_sweep())
        self._make_runs(batch, records, reused, (sweep, self._sweep_record(batch)))

    def _identified(self, batch: Batch, needs: dict[str, list[int]], first_slot: int) -> list[RunRecord]:
        settings = batch.group.blueprint.file.sweep
        is_adaptive = settings is not None and settings.method == "bayes"
        records = []
        for slot, (record, values) in enumerate(
            zip(batch.records, batch.group.trials, strict=True), first_slot
        ):
            job, code = record.job, record.code
            search: object = None
            if settings is not None and is_adaptive:  # the values are unknown, so the slot stands for them
                config = functools.reduce(without, values, job.config)
                job = job.but(name=batch.name, config=config, spelling={})
                search = (slot, settings.model_dump(exclude={"max_trials", "parallel"}))
            elif settings is not None and settings.early_stop is not None:
                search = (None, settings.model_dump(include={"metric", "goal", "early_stop"}))
            known = code is None or code.digest is not None  # code that runs in place may be anything
            same = identity(job, code.digest if code else VERSION, needs, search) if known else ""
            trial = (
                Trial(sweep=0, slot=slot, values=None if is_adaptive else plain(values)) if settings else None
            )
            records.append(msgspec.structs.replace(record, job=job, identity=same, needs=needs, trial=trial))
        return records

    def _make_runs(
        self,
        batch: Batch,
        records: list[RunRecord],
        reused: list[Run | None],
        sweep: tuple[Sweep, SweepRecord] | None,
    ) -> None:
        fresh = iter(self._home.reserve_runs(reused.count(None)))
        numbers = [next(fresh) if run is None else run.id for run in reused]
        at_once = len(records)
        if sweep is not None:
            folder, rules = sweep
            folder.publish(msgspec.structs.replace(rules, runs=rules.runs + numbers))
            at_once = min(len(rules.runs) + at_once, rules.parallel or this_machine().cpus)
        for record, run, number, planned in zip(records, reused, numbers, batch.records, strict=True):
            if run is None:
                trial = (
                    record.trial and sweep and msgspec.structs.replace(record.trial, sweep=sweep[0].number)
                )
                record = msgspec.structs.replace(record, id=number, created=time.time(), trial=trial)
                run = self._submission.create(
                    record, this_machine().threads_for(planned.job, at_once), batch.patch
                )
            batch.runs.append(run)
        self._submission.runs += batch.runs

    def _sweep_record(self, batch: Batch) -> SweepRecord:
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
            code=batch.records[0].code,
            file=batch.records[0].file,
            **settings.model_dump(include={"method", "metric", "goal", "target", "parallel"}),
        )

"""Works out what a plan's jobs need, and the order in which to make them."""

import graphlib
from pathlib import Path

from runyard.base.errors import UserError
from runyard.launch.batch import Batch
from runyard.launch.own_recipe import own_recipe_jobs
from runyard.launch.submission import Submission
from runyard.plan.planner import Invocation, Plan, make_plan


def batches_in_order(submission: Submission, plan: Plan, *, again: bool) -> list[Batch]:
    """The plan's batches and those of the job files that it needs, each after all that it needs."""
    by_file: dict[Path | None, list[Batch]] = {}

    def add(plan: Plan, *, is_needed: bool) -> None:
        check_complete(plan)
        file = str(plan.file) if plan.file else None
        batches = [
            Batch(group, file, reuses=is_needed or (group.is_sweep and not again)) for group in plan.groups
        ]
        by_file[plan.file] = batches
        for batch in batches:
            batch.needs = {name: find(name, batch, batches) for name in batch.group.jobs[0].needs}

    def find(name: str, batch: Batch, siblings: list[Batch]) -> list[Batch | int]:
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
        batch: [need for needs in batch.needs.values() for need in needs if isinstance(need, Batch)]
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

"""At submission: finds the runs that a job's `run:` references mean, and checks that the files are there."""

import os
from collections.abc import Mapping

from runyard.base.errors import UserError
from runyard.spec.file_references import (
    PREFIX,
    SELF,
    Reference,
    in_settings,
    references_in,
    with_runs_renamed,
)
from runyard.spec.job import Job
from runyard.spec.values import map_text
from runyard.store.home import Home
from runyard.store.run import Run
from runyard.store.run_files import FileFinder
from runyard.store.status import LIVE, state_of

Needs = Mapping[str, list[int]]


class ReferenceChecker:
    """Remembers what it has found, since a sweep's trials share most of their references."""

    def __init__(self, home: Home, earlier: Needs) -> None:
        """`earlier` are the needs of a sweep's first trials, since `last` may by now be another run."""
        self._home, self._finder = home, FileFinder()
        self._runs = {
            name.removeprefix(PREFIX): run
            for name, numbers in earlier.items()
            if name.startswith(PREFIX)
            for run in home.existing(numbers)
        }
        self._locations: dict[Reference, str | None] = {}

    def check(self, job: Job) -> tuple[Job, Needs]:
        """The job with numbers in place of `last` and of names, and the needs that its references add."""
        if job.recipe is not None:
            return self._for_recipe(job)
        if any(one.run == SELF for one in references_in(job.but(resume=None))):
            raise UserError(
                f"{job.name}: {PREFIX}{SELF}/... names a file to continue from; put it in `resume:`."
            )
        # A job of `needs` has no number yet, and is found by its name when this job starts.
        wanted = [one for one in references_in(job) if one.run != SELF and one.run not in job.needs]
        needs = {}
        for reference in wanted:
            run = self._run(reference)
            needs[PREFIX + reference.run] = [run.id]
            if self._locate(reference) is None:
                needs[str(run.id)] = [run.id]  # it has yet to write the file, so it must succeed
        return with_runs_renamed(job, {one.run: str(self._run(one).id) for one in wanted}), needs

    def _for_recipe(self, job: Job) -> tuple[Job, Needs]:
        """A recipe's data is read before its run is made, so the references become paths now."""
        needs = {}

        def locate(reference: Reference) -> str:
            run, location = self._run(reference), self._locate(reference)
            if location is None:
                raise UserError(
                    f"{reference} may still change. Wait for that run first: runyard wait {run.id}"
                )
            needs[PREFIX + reference.run] = [run.id]
            return location

        taken_for_a_path = os.path.join(job.directory, PREFIX)
        config = map_text(job.config, lambda text: text.replace(taken_for_a_path, PREFIX))
        config = in_settings(config, locate)
        return (job.but(config=config) if needs else job), needs

    def _run(self, reference: Reference) -> Run:
        if reference.run not in self._runs:
            try:
                self._runs[reference.run] = self._home.run(reference.run)
            except UserError as error:
                raise UserError(f"{reference} names a run's file, and {error}") from None
        return self._runs[reference.run]

    def _locate(self, reference: Reference) -> str | None:
        """None while the run is live."""
        if reference not in self._locations:
            run = self._run(reference)
            is_live = state_of(run).status in LIVE
            self._locations[reference] = None if is_live else str(self._finder.find(run, reference.path))
        return self._locations[reference]

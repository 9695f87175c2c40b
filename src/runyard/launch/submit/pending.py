"""The jobs of one draft on their way to being runs: checked, with their code and data, but not numbered."""

import functools
import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from runyard.base.errors import UserError
from runyard.base.version import VERSION
from runyard.launch.job.prepare import needs_code, prerequisite_of, recipe_data, with_starting_run
from runyard.launch.submit.reuse import identity
from runyard.launch.submit.submission import Submission
from runyard.plan.blueprint import Blueprint
from runyard.plan.planner import Group
from runyard.spec.job import Job
from runyard.spec.job_file import draft_of
from runyard.spec.secrets import MARKER
from runyard.spec.values import as_text, plain, without
from runyard.store.checkpoints import Checkpoint
from runyard.store.records import Code, Parent, RunRecord, Trial
from runyard.store.run import Run


@dataclass(frozen=True)
class Inheritance:
    """What forks, and trials added to a sweep, take from a recorded run."""

    code: Code | None = None  # None takes today's
    patch: str = ""
    code_of: Run | None = None  # whose working folder has that code, for a user's own recipe
    parent: Parent | None = None
    checkpoint: Checkpoint | None = None  # the parent's
    threads: int | None = None


@dataclass(eq=False)
class PendingJobs:
    group: Group
    file: str | None
    reuses: bool = False  # whether an equal run that succeeded stands in for a new one
    inherited: Inheritance = field(default_factory=Inheritance)
    needs: dict[str, list["PendingJobs | int"]] = field(default_factory=dict)
    # Filled by `check`:
    jobs: list[Job] = field(default_factory=list)
    data: list[dict[str, str]] = field(default_factory=list)
    code: Code | None = None
    patch: str = ""
    prerequisites: list["PendingJobs | None"] = field(
        default_factory=list
    )  # of each job, as its settings imply
    # Filled when its runs are made:
    runs: list[Run] = field(default_factory=list)

    @property
    def name(self) -> str:
        """What `needs` and listings call the group."""
        return self.group.name

    def check(self, submission: Submission, *, in_place: bool = False) -> None:
        """Refuse what cannot run, prepare a recipe's data, and capture the code."""
        inherited, secrets = self.inherited, submission.secrets
        self.jobs = [with_starting_run(job, submission.home) for job in self.group.jobs]
        for job in self.jobs:
            submission.check(job)
        for name, needs in self.needs.items():
            if gone := [
                need for need in needs if isinstance(need, int) and not submission.home.numbered(need)
            ]:
                raise UserError(f"{self.name} needs {name}, and its run {gone[0]} has been removed.")
        if self.jobs[0].recipe is not None:
            source, step = None, None
            if inherited.parent is not None and inherited.parent.step is not None:
                source, step = submission.home.numbered(inherited.parent.id), str(inherited.parent.step)
            self.data = recipe_data(self.jobs, secrets, code_of=inherited.code_of, continuing=source, at=step)
        self.code, self.patch = inherited.code, inherited.patch
        if self.code is None and needs_code(self.jobs[0]):
            file = Path(self.file) if self.file else None
            self.code, self.patch = submission.capture(self.jobs[0], file, in_place=in_place)
        if self.jobs[0].recipe is None:
            self.data = [submission.fingerprints.of_command(job, self.code) for job in self.jobs]
        self._check_prerequisites(submission)

    def _check_prerequisites(self, submission: Submission) -> None:
        """Jobs that call for the same run share it. A checkpoint holds all that such a run would give."""
        found = [None if self.inherited.checkpoint else prerequisite_of(job) for job in self.jobs]
        sweep = self.group.blueprint.file.sweep
        if sweep is not None and sweep.method == "bayes" and any(job != found[0] for job in found):
            raise UserError(
                f"{self.name}: a Bayesian sweep cannot vary what a run that it needs depends on, such as the "
                "pictures or image_tokenizer.*. Use a grid or a random sweep for those."
            )
        batches: dict[str, PendingJobs] = {}
        for job in found:
            if job is not None and identity(job) not in batches:
                group = Group(Blueprint(draft_of(job)), [{}], [job])
                batches[identity(job)] = batch = PendingJobs(group, self.file, reuses=True)
                batch.check(submission)
        self.prerequisites = [None if job is None else batches[identity(job)] for job in found]

    def records(self, first_slot: int = 0) -> list[RunRecord]:
        """Without their own or their sweep's numbers. The batches that this one needs must have runs."""
        needs = {name: _numbers(found) for name, found in self.needs.items()}
        shared = RunRecord(
            id=0,
            created=0,
            job=self.jobs[0],
            code=self.code,
            file=self.file,
            parent=self.inherited.parent,
            needs=needs,
        )
        return [self._record(shared, index, first_slot + index) for index in range(len(self.jobs))]

    def _record(self, shared: RunRecord, index: int, slot: int) -> RunRecord:
        job, values, sweep = self.jobs[index], self.group.trials[index], self.group.blueprint.file.sweep
        trial = Trial(sweep=0, slot=slot, values=plain(values)) if sweep else None
        if (first := self.prerequisites[index]) is not None:
            shared = msgspec.structs.replace(shared, needs={**shared.needs, first.name: _numbers([first])})
        circumstances: list[object] = [VERSION, shared.needs]
        if self.code is not None:
            circumstances[0] = (self.code.digest, os.path.relpath(job.directory, self.code.root))
        if self.inherited.checkpoint is not None:
            circumstances.append(shared.parent)
        # A Bayesian trial's values are unknown, so its slot stands for them.
        if sweep is not None and sweep.method == "bayes":
            job = job.but(name=self.name, config=functools.reduce(without, values, job.config), spelling={})
            trial = Trial(sweep=0, slot=slot, values=None)
            circumstances += [slot, sweep.model_dump(exclude={"max_trials", "parallel"})]
        elif sweep is not None and sweep.early_stop is not None:
            circumstances.append(sweep.model_dump(include={"metric", "goal", "early_stop"}))
        runs_in_place = self.code is not None and self.code.snapshot is None  # so its code may be anything
        sweeps_a_secret = MARKER.search(as_text(values)) is not None  # so equal markers may hide other values
        same = "" if runs_in_place or sweeps_a_secret else identity(job, *circumstances)
        return msgspec.structs.replace(shared, job=job, data=self.data[index], identity=same, trial=trial)


def _numbers(needs: list[PendingJobs | int]) -> list[int]:
    return [
        number
        for need in needs
        for number in ([need] if isinstance(need, int) else [run.id for run in need.runs])
    ]

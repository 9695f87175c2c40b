"""The jobs of one draft on their way to being runs: first as planned, then checked, with code and data."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from runyard.base.errors import UserError
from runyard.base.version import VERSION
from runyard.launch.job.pins import PinnedRuns
from runyard.launch.job.prepare import Reads, needs_code, prerequisite_of, with_starting_run
from runyard.launch.submit.references import Needs, ReferenceChecker
from runyard.launch.submit.reuse import identity, knows_its_image, knows_its_inputs
from runyard.launch.submit.submission import Submission
from runyard.plan.blueprint import Blueprint
from runyard.plan.planner import Group
from runyard.spec.file_references import PREFIX
from runyard.spec.job import Job
from runyard.spec.job_file import draft_of
from runyard.spec.secrets import MARKER
from runyard.spec.template import fields_in
from runyard.spec.values import as_text, plain, without
from runyard.store.checkpoints import Checkpoint
from runyard.store.pins import Pins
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
    pinned: PinnedRuns = field(default_factory=PinnedRuns)
    needs: Needs = field(default_factory=dict)  # of the trials so far
    files_of: int | None = None


@dataclass(frozen=True, eq=False)
class PendingJobs:
    group: Group
    file: str | None
    reuses: bool = False  # whether an equal run that succeeded stands in for a new one
    is_implied: bool = False  # a recipe's settings call for it
    inherited: Inheritance = field(default_factory=Inheritance)
    needs: Mapping[str, Sequence["PendingJobs | int"]] = field(default_factory=dict)  # a number is a run

    @property
    def name(self) -> str:
        """What `needs` and listings call the group."""
        return self.group.name

    def check(self, submission: Submission, *, in_place: bool = False) -> "CheckedJobs":
        """Refuse what cannot run, prepare a recipe's data, and capture the code."""
        holding = list(map(self.inherited.pinned.hold, self.group.jobs, self.group.trials))
        references = ReferenceChecker(submission.home, self.inherited.needs)
        referring = [references.check(job) for job, _ in holding]
        jobs = [with_starting_run(job, submission.home) for job, _ in referring]
        for job in jobs:
            submission.check(job)
        self._check_needed_runs(submission)
        declared = [_declared_inputs(submission, job) for job in jobs]
        reads = [Reads(data) for data in declared]
        if jobs[0].recipe is not None:
            prepared = self._recipe_data(submission, jobs, [held for _, held in holding])
            reads = [Reads(data | own.data, own.pins) for data, own in zip(declared, prepared, strict=True)]
        code, patch = self._code(submission, jobs[0], in_place=in_place)
        # A fork must find the image tokenizer that its parent had, whatever has been installed since.
        surroundings = [None if self.is_implied else submission.surroundings(job) for job in jobs]
        prerequisites = self._check_prerequisites(submission, jobs)
        referenced, uses_images = [needs for _, needs in referring], submission.target.container is not None
        return CheckedJobs(
            self, jobs, reads, surroundings, code, patch, prerequisites, referenced, uses_images
        )

    def _check_needed_runs(self, submission: Submission) -> None:
        for name, needs in self.needs.items():
            for need in needs:
                if isinstance(need, int) and not submission.home.numbered(need):
                    raise UserError(f"{self.name} needs {name}, and its run {need} has been removed.")

    def _recipe_data(self, submission: Submission, jobs: list[Job], held: list[Pins]) -> list[Reads]:
        parent, source, step = self.inherited.parent, None, None
        if parent is not None and parent.step is not None:
            source, step = submission.home.numbered(parent.id), str(parent.step)
        return submission.recipe_data(
            jobs, code_of=self.inherited.code_of, continuing=source, at=step, held=held
        )

    def _code(self, submission: Submission, job: Job, *, in_place: bool) -> tuple[Code | None, str]:
        if self.inherited.code is not None or not needs_code(job):
            return self.inherited.code, self.inherited.patch
        return submission.capture(job, Path(self.file) if self.file else None, in_place=in_place)

    def _check_prerequisites(self, submission: Submission, jobs: list[Job]) -> list["CheckedJobs | None"]:
        """Jobs that call for the same run share it. A checkpoint holds all that such a run would give."""
        found = [None if self.inherited.checkpoint else prerequisite_of(job) for job in jobs]
        sweep = self.group.blueprint.file.sweep
        if sweep is not None and sweep.method == "bayes" and any(job != found[0] for job in found):
            raise UserError(
                f"{self.name}: a Bayesian sweep cannot vary what a run that it needs depends on, such as the "
                "pictures or image_tokenizer.*. Use a grid or a random sweep for those."
            )
        checked: dict[str, CheckedJobs] = {}
        for job in found:
            if job is not None and identity(job) not in checked:
                group = Group(Blueprint(draft_of(job)), [{}], [job])
                checked[identity(job)] = PendingJobs(group, self.file, reuses=True, is_implied=True).check(
                    submission
                )
        return [None if job is None else checked[identity(job)] for job in found]


def _declared_inputs(submission: Submission, job: Job) -> dict[str, str]:
    found = submission.fingerprints.of_inputs(job)
    missing = [entry for entry, fingerprint in found.items() if not fingerprint]
    # A need may yet write it, and another machine may have it.
    if missing and not job.needs and submission.target.is_local:
        raise UserError(f"{job.name}: its input {missing[0]} matches nothing in {job.directory}.")
    return found


RunsOf = Mapping[PendingJobs, Sequence[Run]]
"""The runs of the jobs that have been submitted so far."""


@dataclass(frozen=True, eq=False)
class CheckedJobs:
    """Each sequence has an entry for each trial."""

    pending: PendingJobs
    jobs: Sequence[Job]
    reads: Sequence[Reads]
    surroundings: Sequence[object]
    code: Code | None
    patch: str
    prerequisites: Sequence["CheckedJobs | None"]  # as the job's settings imply
    referenced: Sequence[Needs]  # the runs whose files it names
    uses_images: bool

    def records(self, runs_of: RunsOf, first_slot: int = 0) -> list[RunRecord]:
        """Without their own or their sweep's numbers. All that these jobs need must be in `runs_of`."""
        shared = RunRecord(
            id=0,
            created=0,
            job=self.jobs[0],
            code=self.code,
            file=self.pending.file,
            parent=self.pending.inherited.parent,
            files_of=self.pending.inherited.files_of,
            needs={name: _numbers(found, runs_of) for name, found in self.pending.needs.items()},
        )
        if shared.files_of is not None:
            shared.needs[f"{PREFIX}{shared.files_of}"] = [shared.files_of]
        return [self._record(shared, index, first_slot + index, runs_of) for index in range(len(self.jobs))]

    def _record(self, shared: RunRecord, index: int, slot: int, runs_of: RunsOf) -> RunRecord:
        group = self.pending.group
        job, values, sweep = self.jobs[index], group.trials[index], group.blueprint.file.sweep
        trial = Trial(sweep=0, slot=slot, values=plain(values)) if sweep else None
        if (first := self.prerequisites[index]) is not None:
            needs = {**shared.needs, first.pending.name: _numbers([first.pending], runs_of)}
            shared = msgspec.structs.replace(shared, needs=needs)
        reads = self.reads[index]
        shared = msgspec.structs.replace(
            shared,
            needs={**shared.needs, **self.referenced[index]},
            data=reads.data,
            weights=reads.pins.weights,
            revisions=reads.pins.revisions,
        )
        circumstances: list[object] = [VERSION, shared.needs, self.surroundings[index]]
        circumstances += [shared.data, shared.weights, shared.revisions]
        if self.code is not None:
            circumstances[0] = (self.code.digest, _relative(job.directory, self.code.root))
            if job.recipe is not None:  # the user's own recipe still runs on this release's trainer
                circumstances.append(VERSION)
        if self.pending.inherited.checkpoint is not None:
            circumstances.append(shared.parent)
        # A Bayesian trial's values are unknown, so its slot stands for them.
        if sweep is not None and sweep.method == "bayes":
            job = job.but(name=group.name, config=functools.reduce(without, values, job.config), spelling={})
            trial = Trial(sweep=0, slot=slot, values=None)
            circumstances += [slot, sweep.model_dump(exclude={"max_trials", "parallel"})]
        elif sweep is not None and sweep.early_stop is not None:
            circumstances.append(sweep.model_dump(include={"metric", "goal", "at", "early_stop"}))
        runs_in_place = self.code is not None and self.code.snapshot is None  # among files of any kind
        sweeps_a_secret = MARKER.search(as_text(values)) is not None  # so equal markers may hide other values
        # Nor is it known what a Bayesian trial's later values will make it read.
        is_bayesian = trial is not None and trial.values is None
        varies = is_bayesian and any(field.key in values for field in fields_in(job.inputs or []))
        is_known = knows_its_inputs(job, reads.data) and not (runs_in_place or sweeps_a_secret or varies)
        is_known &= not self.uses_images or knows_its_image(job)
        same = identity(job, *circumstances) if is_known else ""
        return msgspec.structs.replace(shared, job=job, identity=same, trial=trial)


@functools.cache
def _relative(folder: str, root: str) -> str:
    """Once for all the trials of a sweep."""
    return os.path.relpath(folder, root)


def _numbers(needs: Sequence[PendingJobs | int], runs_of: RunsOf) -> list[int]:
    return [
        number
        for need in needs
        for number in ([need] if isinstance(need, int) else [run.id for run in runs_of[need]])
    ]

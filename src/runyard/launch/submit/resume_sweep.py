"""`resume` of a sweep: finishes its trials, and adds those that a higher limit or new values call for."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from runyard.base.errors import UserError
from runyard.launch.job.own_recipe import own_recipe_jobs
from runyard.launch.job.pins import PinnedRuns
from runyard.launch.submit.pending import Inheritance, PendingJobs
from runyard.launch.submit.recorded_job import moved_folder, recover_secrets
from runyard.launch.submit.resume import ResumeOptions, resume_runs
from runyard.launch.submit.run import RunMaker
from runyard.launch.submit.submission import Submission, patch_of
from runyard.plan.blueprint import Blueprint
from runyard.plan.overrides import Override, apply_job_overrides, parse_sweep
from runyard.plan.planner import Group, Plan, conceal, make_jobs, trial_values
from runyard.spec.sweep import Choice
from runyard.spec.values import Tree, as_text, plain
from runyard.store import checkpoints
from runyard.store.home import Home
from runyard.store.repair import repaired
from runyard.store.run import Run
from runyard.store.sweeps import Sweep, SweepRecord


def resume_all(
    submission: Submission,
    runs: list[Run],
    sweeps: list[Sweep],
    options: ResumeOptions,
    max_trials: int | None,
    added: Sequence[str],
) -> None:
    for sweep in sweeps:
        resume_sweep(submission, sweep, options, max_trials, added)
    taken = {run.id for run in submission.runs}
    resume_runs(submission, [run for run in runs if run.id not in taken], options)


def resume_sweep(
    submission: Submission, sweep: Sweep, options: ResumeOptions, max_trials: int | None, added: Sequence[str]
) -> None:
    earlier = _relocated(sweep)
    recover_secrets(earlier.blueprint, earlier.file, submission.secrets)
    existing = repaired(submission.home.existing(earlier.runs))  # a trial beyond repair is made again
    before = Blueprint.from_json(earlier.blueprint)
    growth = conceal([_with_more_values(before, parse_sweep(word)) for word in added], submission.secrets)
    if max_trials is not None:
        if max_trials < len(existing):
            raise UserError(
                f"sweep {sweep.label} already has {len(existing)} trials; --max-trials cannot lower that."
            )
        growth.append(Override("job.sweep.max_trials", max_trials))
    if earlier.declared_goal is not None:  # its trials were judged by it, whatever the metric's name says
        growth.append(Override("job.sweep.goal", earlier.declared_goal))
    draft, changes = apply_job_overrides(before.draft, [*growth, *options.overrides])
    blueprint = Blueprint(draft, before.overrides + changes, before.typed_in)
    checked = None
    if values := _missing_trials(blueprint, existing, earlier.method):
        model = existing[0] if existing else None
        inherited = _inheritance(submission, earlier, model, current_code=options.current_code)
        recorded = {name: numbers for run in existing for name, numbers in run.record().needs.items()}
        inherited = dataclasses.replace(inherited, pinned=PinnedRuns.of(existing), needs=recorded)
        jobs = make_jobs(blueprint, values, own_recipe_jobs(submission.secrets, inherited.code_of))
        needs = {name: recorded[name] for name in jobs[0].needs if name in recorded}
        pending = PendingJobs(Group(blueprint, values, jobs), earlier.file, inherited=inherited, needs=needs)
        checked = pending.check(submission)
    elif blueprint.parameters != before.parameters:
        raise UserError(
            f"sweep {sweep.label} is at its limit of trials; raise that too, with --max-trials N."
        )
    submission.add_sweep(sweep)
    resume_runs(submission, existing, options)
    if checked is not None:
        RunMaker(submission).add_trials(checked, sweep, earlier, [run.id for run in existing])
    elif options.overrides:  # for the trials that are added later
        sweep.publish(replace(earlier, version=earlier.version + 1, blueprint=blueprint.to_json()))


def _relocated(sweep: Sweep) -> SweepRecord:
    """Its record, made to name today's project if its own is gone, as after a move or an import."""
    rules, home = sweep.record(), Home(sweep.home)
    if rules.code is None or os.path.isdir(rules.code.root):
        return rules
    stored = rules.blueprint
    draft = {**stored["draft"], "directory": moved_folder(stored["draft"]["directory"], rules.code, home)}
    blueprint = {**stored, "draft": draft, "typed_in": moved_folder(stored["typed_in"], rules.code, home)}
    code = replace(rules.code, root=moved_folder(rules.code.root, rules.code, home))
    rules = replace(rules, version=rules.version + 1, blueprint=blueprint, code=code)
    sweep.publish(rules)
    return rules


def _inheritance(
    submission: Submission, sweep: SweepRecord, model: Run | None, *, current_code: bool
) -> Inheritance:
    """New trials start as `model`, one of the sweep's runs, did."""
    record = model.record() if model else None
    # A trial that the sweep took over may be a fork when the sweep is not.
    fork = record if sweep.blueprint["draft"]["dialect"] == "record" else None
    parent, files_of = (fork.parent, fork.files_of) if fork else (None, None)
    checkpoint = None
    if parent is not None and parent.step is not None:
        checkpoint = checkpoints.choose(submission.home.run(str(parent.id)), str(parent.step))
    if current_code:
        return Inheritance(parent=parent, checkpoint=checkpoint, files_of=files_of)
    patch = patch_of(model.latest()) if model else ""
    return Inheritance(sweep.code, patch, model, parent, checkpoint, files_of=files_of)


def _with_more_values(blueprint: Blueprint, addition: Override) -> Override:
    parameter = blueprint.parameters.get(addition.key)
    if not (isinstance(parameter, Choice) and isinstance(addition.value, list)) or parameter.weights:
        lists = ", ".join(key for key, known in blueprint.parameters.items() if isinstance(known, Choice))
        raise UserError(
            f"--sweep can add values only to the sweep's listed parameters ({lists or 'it has none'}), not "
            f"to {addition.key}."
        )
    new = [value for value in addition.value if plain(value) not in plain(parameter.values)]
    return Override(f"job.sweep.parameters.{addition.key}", [*parameter.values, *new])


def _missing_trials(blueprint: Blueprint, existing: list[Run], method: str) -> list[Tree]:
    wanted = trial_values(blueprint, Plan())
    room = max(0, len(wanted) - len(existing))
    if method == "bayes":
        return wanted[len(existing) :]
    made = Counter(_signature(trial.values or {}) for run in existing if (trial := run.record().trial))
    missing = []
    for values in wanted:
        made[signature := _signature(values)] -= 1
        if made[signature] < 0:
            missing.append(values)
    return missing[:room]


def _signature(values: Tree) -> str:
    return as_text(plain(dict(sorted(values.items()))))

"""`fork`: new runs with another's settings and code, afresh or from one of its checkpoints."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.launch.job.own_recipe import own_recipe_jobs
from runyard.launch.job.pins import PinnedRuns
from runyard.launch.job.prepare import model_dir_of
from runyard.launch.job.shell import takes_more_words
from runyard.launch.project.products import needed_files
from runyard.launch.submit.pending import Inheritance, PendingJobs
from runyard.launch.submit.recorded_job import code_for, recall
from runyard.launch.submit.reported_options import check_job_keys, with_reported_options
from runyard.launch.submit.reuse import changed_inputs
from runyard.launch.submit.run import check_complete, submit
from runyard.launch.submit.submission import Submission
from runyard.plan import hydra
from runyard.plan.blueprint import Blueprint
from runyard.plan.overrides import Override, apply_job_overrides
from runyard.plan.planner import Group, Plan, make_jobs, trial_values
from runyard.spec.dialects import command_line
from runyard.spec.job import Command, Job
from runyard.spec.job_file import draft_of
from runyard.spec.template import fields_in
from runyard.spec.values import assign, flatten, merge
from runyard.store import checkpoints
from runyard.store.privacy import refuse_closed
from runyard.store.records import Parent, RunRecord
from runyard.store.run import Run
from runyard.store.status import LIVE, state_of


def fork_run(
    submission: Submission,
    parent: Run,
    overrides: Sequence[Override],
    words: list[str],
    *,
    at: str | None,
    current_code: bool,
    with_files: bool,
) -> None:
    """`words` are added to its command. Overrides of `sweep` make it a sweep of forks."""
    origin = recall(parent, submission.secrets)
    if origin.trial is not None and origin.trial.values is None:
        raise UserError(f"run {parent.id} has not started, so its sweep has not yet chosen its values.")
    if at is not None and origin.job.recipe is None:
        raise UserError(
            f"run {parent.id} is a command, whose checkpoints runyard cannot read, so --at does not apply. "
            f"Fork it --with-files, or name a file in a setting, as in ckpt=run:{parent.id}/out/last.pt"
        )
    if with_files:
        refuse_closed(parent)
        _check_has_files(parent, origin)
    elif origin.files_of is not None and submission.home.numbered(origin.files_of) is None:
        raise UserError(
            f"run {parent.id} started with the files of a run that has been removed. "
            "Add --with-files to start the fork with the files that its parent ended with."
        )
    template = _with_words(origin.job, submission.secrets.conceal(words)) if words else origin.job
    if model_dir := model_dir_of(template):
        notice(
            f"note: {model_dir} belongs to run {parent.id}, so the fork does not write there. "
            "To keep a copy of the fork, add train.model_dir=PLACE."
        )
        template = template.but(config=assign(template.config, "train.model_dir", None))
    check_job_keys(template, parent, overrides)
    template = with_reported_options(template, parent, overrides)
    code_of = None if current_code else parent
    blueprint = Blueprint(*apply_job_overrides(draft_of(template), overrides))
    values = trial_values(blueprint, plan := Plan(secrets=submission.secrets))
    check_complete(plan)
    group = Group(
        blueprint, values, make_jobs(blueprint, values, own_recipe_jobs(submission.secrets, code_of))
    )
    job = group.jobs[0]
    checkpoint = None if at is None else checkpoints.choose(parent, at)
    # The parent's thread count is part of what gave its bits.
    keeps_threads = (job.resources, job.env) == (origin.job.resources, origin.job.env) and not group.is_sweep
    before, after = flatten(origin.job.config), flatten(job.config)
    renewed = {item.key.removeprefix("config.") for item in overrides} | blueprint.parameters.keys()
    renewed |= {key for key in before if before[key] != after.get(key)}
    inherited = Inheritance(
        *code_for(submission, parent, origin, job, current=current_code),
        code_of=code_of,
        parent=Parent(id=parent.id, step=checkpoint.step if checkpoint else None),
        files_of=parent.id if with_files else origin.files_of,
        checkpoint=checkpoint,
        threads=parent.latest().request().threads if keeps_threads else None,
        pinned=PinnedRuns.of([parent], renewed),
    )
    needs = {
        name: origin.needs.get(name) or [run.id for run in submission.home.select([name])]
        for name in job.needs
    }
    (checked,) = submit(submission, [PendingJobs(group, origin.file, inherited=inherited, needs=needs)])
    changed = changed_inputs(origin.data, checked.reads[0].data)
    if (outcome := state_of(parent).outcome) is not None and outcome.needs:
        now, needed = needed_files(parent), {one for found in checked.referenced[0].values() for one in found}
        needed |= {one for found in needs.values() for one in found}
        changed += [
            f"run {one}" for one, then in outcome.needs.items() if one in needed and now.get(one) != then
        ]
    if changed := [key for key in changed if key not in renewed]:
        notice(
            f"note: {', '.join(changed)} changed since run {parent.id} was made; the fork reads the "
            "current version."
        )


def _check_has_files(parent: Run, origin: RunRecord) -> None:
    if origin.job.recipe is not None:
        raise UserError(f"run {parent.id} ran a recipe. To continue from its checkpoint, give --at last.")
    if origin.code is None or origin.code.snapshot is None:
        raise UserError(
            f"run {parent.id} ran in place, so its forks already see its files. Leave out --with-files."
        )
    if state_of(parent).status in LIVE:
        raise UserError(
            f"run {parent.id}'s files may still change. Wait for it first: runyard wait {parent.id}"
        )


def _with_words(job: Job, words: list[str]) -> Job:
    if job.command is None or not takes_more_words(job.command):
        raise UserError(
            "words after `--` can be added only to a command that runs one program; use KEY=VALUE."
        )
    added = command_line.read(["program", *words], Path(job.directory)).data
    if again := flatten(added["config"]).keys() & flatten(job.config).keys():
        raise UserError(f"the command already sets {min(again)}; change it with {min(again)}=VALUE.")
    templates = added["command"][1:]
    if isinstance(job.command, str):  # a field is quoted when it is filled
        quoted = [word if fields_in([word]) else shlex.quote(word) for word in templates]
        command: Command = " ".join([job.command.rstrip(), *quoted])
    else:
        command = hydra.with_words(job.command, templates, Path(job.directory))
    return job.but(command=command).with_config(merge(job.spelled_config(), added["config"]))

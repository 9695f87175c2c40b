"""From what `run` was given to jobs: dialect, job keys, sweep, config overrides, validation."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runyard import recipes
from runyard.base.errors import UserError, did_you_mean
from runyard.plan import checks, trials
from runyard.plan.blueprint import Blueprint
from runyard.plan.checks import idle_mounts, missing_for
from runyard.plan.layout import with_layout
from runyard.plan.mounts import apply_mounts
from runyard.plan.overrides import Override, apply_job_overrides, parse_overrides, parse_sweep
from runyard.spec.dialects import Request, command_line, read_drafts
from runyard.spec.draft import COMMAND_LINE, Draft
from runyard.spec.job import Job
from runyard.spec.job_file import draft_of, written
from runyard.spec.secrets import Secrets
from runyard.spec.settings import located
from runyard.spec.sweep import MAX_TRIALS
from runyard.spec.template import FIELD, MEANINGS, command_of, env_of, words_of
from runyard.spec.values import Tree, as_text, assign, flatten, has_key

OwnRecipeJobs = Callable[[Blueprint, list[Tree]], list[Job]]
"""Makes the jobs of a user's own recipe, whose config class only the worker may import."""


@dataclass(frozen=True)
class Invocation:
    """The words and options of `run` and `plan`."""

    spec: str | None = None  # a file or a packaged example
    command: Sequence[str] = ()  # the words after `--`
    overrides: Sequence[str] = ()
    sweeps: Sequence[str] = ()
    max_trials: int | None = None
    recipe: str | None = None
    configs: Sequence[str] = ()  # the named configs to take from the file
    mounts: Sequence[str] = ()  # PATH=LOCAL
    notify: object = None  # runyard.yaml's, for the jobs that have none
    python_path: str | None = None  # the shell's PYTHONPATH, for the commands that set none
    may_fetch: bool = False  # `run` fetches a config that a file names by URL; `plan` does not


@dataclass(frozen=True)
class Group:
    """The jobs of one draft: a single job, or the trials of a sweep."""

    blueprint: Blueprint
    trials: list[Tree]
    jobs: list[Job]

    @property
    def is_sweep(self) -> bool:
        return self.blueprint.file.sweep is not None

    @property
    def name(self) -> str:
        """What `needs` and listings call the group."""
        if not self.is_sweep:
            return self.jobs[0].name
        name = self.blueprint.file.name
        return name if name and "{" not in name else self.blueprint.draft.default_name


@dataclass
class Plan:
    groups: list[Group] = field(default_factory=list)
    file: Path | None = None
    secrets: Secrets = field(default_factory=Secrets.from_environment)
    notes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # what `run` still needs

    @property
    def jobs(self) -> list[Job]:
        return [job for group in self.groups for job in group.jobs]


def make_plan(invocation: Invocation, own_recipe_jobs: OwnRecipeJobs) -> Plan:
    plan = Plan()
    overrides = conceal(_all_overrides(invocation), plan.secrets)
    plan.file, drafts = _read(invocation, overrides, plan.secrets)
    if notify := plan.secrets.conceal(invocation.notify, "notify"):
        drafts = [dataclasses.replace(draft, data={"notify": notify, **draft.data}) for draft in drafts]
    if invocation.python_path and invocation.recipe is None:
        drafts = [_with_python_path(draft, invocation.python_path) for draft in drafts]
    total = 0
    wanted = [
        override for override in overrides if any(_has_setting(draft, override.key) for draft in drafts)
    ]
    for draft in apply_mounts(drafts, invocation.mounts):
        # In a file of several commands, a setting that only some of them have is meant for those.
        is_command = "command" in draft.data and draft.dialect == "native" and invocation.recipe is None
        own = [
            item
            for item in overrides
            if not is_command or item not in wanted or _has_setting(draft, item.key)
        ]
        blueprint = _blueprint(draft, own, invocation, plan.secrets)
        plan.notes += blueprint.draft.notes
        plan.missing += draft.missing
        values = trial_values(blueprint, plan)
        if (total := total + len(values)) > MAX_TRIALS:
            raise UserError(f"the file makes more than {MAX_TRIALS:,} jobs, which is the limit.")
        jobs = make_jobs(blueprint, values, own_recipe_jobs, plan)
        plan.groups.append(Group(blueprint, values, jobs))
        plan.notes += _notes_on(plan.groups[-1])
        plan.missing += missing_for(jobs[0], blueprint.draft)
    for name in plan.secrets.unresolved([group.jobs[0].but(notify=[]) for group in plan.groups]):
        plan.missing.append(f"the secret {name}, from a variable of that name.")
    plan.notes = list(map(plan.secrets.scrub, dict.fromkeys(plan.notes)))
    plan.missing = list(dict.fromkeys(plan.missing))
    return plan


def _with_python_path(draft: Draft, path: str) -> Draft:
    env = written(draft, "env")
    if "command" not in draft.data or "recipe" in draft.data or not isinstance(env, dict):
        return draft
    return dataclasses.replace(draft, data={**draft.data, "env": {"PYTHONPATH": path, **env}})


def _has_setting(draft: Draft, key: str) -> bool:
    sections = (written(draft, "config"), written(draft, "sweep.parameters"))
    return any(isinstance(section, dict) and has_key(section, key) for section in sections)


def _blueprint(
    draft: Draft, overrides: list[Override], invocation: Invocation, secrets: Secrets
) -> Blueprint:
    as_filed = dataclasses.replace(draft, data=secrets.conceal(draft.data))
    draft, overrides = apply_job_overrides(as_filed, overrides)
    if invocation.recipe is None:
        return Blueprint(
            _with_global_batch(draft, overrides) if draft.dialect == "graphcore" else draft, overrides
        )
    if "command" in draft.data and "recipe" not in draft.data:
        from runyard.plan.translate import stand_in

        is_used = draft.dialect in ("script", COMMAND_LINE) or draft.locate("command") == COMMAND_LINE
        flags = [] if is_used else secrets.conceal(list(invocation.command))
        draft = stand_in(draft, as_filed, invocation.recipe, flags, may_fetch=invocation.may_fetch)
        return Blueprint(draft, overrides)
    if invocation.command:
        raise UserError(
            f"{invocation.spec} has no program for the flags after `--`; give settings as KEY=VALUE."
        )
    return Blueprint(apply_job_overrides(draft, [Override("job.recipe", invocation.recipe)])[0], overrides)


def _with_global_batch(draft: Draft, overrides: list[Override]) -> Draft:
    from runyard.spec.dialects.graphcore import batch_of, is_batch_key

    config = written(draft, "config")
    for override in overrides:
        config = assign(config, override.key, override.value)
    try:
        batch = batch_of(config)
    except UserError as error:
        raise UserError(located(draft.locate(""), f"{draft.default_name}: {error}")) from None
    varies = any(map(is_batch_key, written(draft, "sweep.parameters")))
    if batch is None or varies or "description" in draft.data:
        return draft
    return dataclasses.replace(draft, data={**draft.data, "description": str(batch)})


def revise(job: Job, overrides: Sequence[Override], own_recipe_jobs: OwnRecipeJobs | None = None) -> Job:
    """A recorded job with overrides on top."""
    blueprint = Blueprint(*apply_job_overrides(draft_of(job), overrides))
    if blueprint.file.sweep is not None:
        raise UserError("this command takes one value for each key, not a sweep.")
    return make_jobs(blueprint, [{}], own_recipe_jobs)[0]


def conceal(overrides: Sequence[Override], secrets: Secrets) -> list[Override]:
    return [Override(item.key, secrets.conceal(item.value, item.key)) for item in overrides]


def trial_values(blueprint: Blueprint, plan: Plan) -> list[Tree]:
    if (sweep := blueprint.file.sweep) is None or not blueprint.parameters:
        return [{}]
    limit = sweep.max_trials
    if limit is None and sweep.method != "grid":
        plan.missing.append(f"a trial limit, since a {sweep.method} sweep has no end: --max-trials N.")
        limit = 1
    if sweep.acts_on_results and sweep.settled_goal is None:
        plan.missing.append(
            f"a goal, since the name {sweep.metric} does not say whether higher or lower is better: "
            "sweep.goal=maximize or sweep.goal=minimize."
        )
    if sweep.method == "bayes":
        plan.notes.append("A Bayesian sweep picks each trial's values when it starts; a plan shows examples.")
    try:
        return trials.expand(sweep, blueprint.parameters, limit)
    except UserError as error:
        raise UserError(located(blueprint.draft.locate("sweep"), str(error))) from None


def make_jobs(
    blueprint: Blueprint,
    values: list[Tree],
    own_recipe_jobs: OwnRecipeJobs | None,
    plan: Plan | None = None,
) -> list[Job]:
    """What a translation or a layout has to say is added to `plan`."""
    if blueprint.has_own_recipe:
        assert own_recipe_jobs is not None
        jobs = own_recipe_jobs(blueprint, values)
    else:
        jobs = [blueprint.job(trial) for trial in values]
    jobs = [with_layout(job, blueprint) for job in jobs]
    missing = list(dict.fromkeys(item for job in jobs for item in job.missing))
    if plan is not None:
        plan.notes += dict.fromkeys(note for job in jobs for note in job.notes)
        plan.missing += missing
    elif missing:
        raise UserError(f"this job cannot run yet. It needs {missing[0]}")
    jobs = [job.but(notes=[], missing=[]) if job.notes or job.missing else job for job in jobs]
    _check_run_fields(jobs[0], blueprint.draft)
    known = {**written(blueprint.draft, "config"), **dict.fromkeys(_swept_in_file(blueprint))}
    if jobs[0].command is None and jobs[0].recipe is None:
        if unknown := next((key for key in blueprint.typed_keys if not has_key(known, key)), None):
            raise UserError(
                f"'{unknown}' is not a setting of the file. {did_you_mean(unknown, flatten(known))}"
            )
    elif jobs[0].command is not None:
        checks.check_typed_keys(jobs[0], known, blueprint.typed_keys)
        if blueprint.draft.dialect == "native":
            checks.check_fields(jobs[0], blueprint.draft)
        for job in jobs:
            _check_renders(job, blueprint.draft)
    return jobs


def _swept_in_file(blueprint: Blueprint) -> list[str]:
    swept = written(blueprint.draft, "sweep.parameters")
    return [key for key in swept if blueprint.place_of_parameter(key) != COMMAND_LINE]


def _check_renders(job: Job, draft: Draft) -> None:
    try:
        words = [*(command_of(job) or ""), *env_of(job).values()]
    except UserError as error:
        raise UserError(located(draft.locate("command"), str(error))) from None
    if "\0" in "".join(words):
        raise UserError(
            located(draft.locate("command"), "a command or variable cannot hold a NUL character.")
        )


def _check_run_fields(job: Job, draft: Draft) -> None:
    for key, texts in (("command", words_of(job.command)), ("env", list(job.env.values()))):
        for found in FIELD.finditer(" ".join(texts)):
            if found[1] not in MEANINGS:
                problem = (
                    f"{found[0]} is not one of the values that runyard fills in. "
                    f"{did_you_mean(found[1], MEANINGS)}"
                )
                raise UserError(located(draft.locate(key), problem))
            if key == "command" and isinstance(job.command, str):
                problem = f"a shell line cannot hold {found[0]}; pass it through `env:`."
                raise UserError(located(draft.locate(key), problem))


def _notes_on(group: Group) -> list[str]:
    job, notes = group.jobs[0], []
    if paths := idle_mounts(job):
        notes.append(
            f"The job does not name these paths, so they are not mounted: {', '.join(paths)}. "
            "To mount one, add --mount PATH=LOCAL."
        )
    if job.command is not None and (unused := checks.unused_keys(job)):
        notes.append(f"The command does not use {', '.join(unused)}; a script can read runyard.config().")
    return notes


def _all_overrides(invocation: Invocation) -> list[Override]:
    swept = [
        Override(f"job.sweep.parameters.{item.key}", item.value)
        for item in map(parse_sweep, invocation.sweeps)
    ]
    limit = [Override("job.sweep.max_trials", invocation.max_trials)] if invocation.max_trials else []
    return [*swept, *limit, *parse_overrides(invocation.overrides)]


def _read(
    invocation: Invocation, overrides: list[Override], secrets: Secrets
) -> tuple[Path | None, list[Draft]]:
    spec, words = invocation.spec, secrets.conceal(list(invocation.command))
    if spec is None and invocation.configs:
        raise UserError("--config chooses among a file's named configs, so name the file.")
    if spec is None and invocation.recipe is not None:
        name, data = invocation.recipe.rpartition(":")[2], {"command": words} if words else {}
        return None, [Draft(data, Path.cwd(), name, COMMAND_LINE, {"": COMMAND_LINE})]
    if spec is None:
        if not words:
            raise UserError("name a job file or an example, such as gpt2-tiny, or give a command after `--`.")
        return None, [command_line.read(words, Path.cwd())]
    env = {
        item.key.removeprefix("env."): as_text(item.value)
        for item in overrides
        if item.key.startswith("env.")
    }
    request = Request(invocation.configs, words, invocation.recipe is not None, env)
    if os.path.exists(spec) and not (Path(spec).is_dir() and spec in recipes.examples()):
        drafts = read_drafts(Path(spec), request)
        if os.path.isfile(spec):
            return Path(spec).absolute(), drafts
        return None, [dataclasses.replace(draft, directory=Path.cwd()) for draft in drafts]  # from a pipe
    examples = recipes.examples()
    if spec not in examples:
        files = [path.name for path in Path.cwd().glob("*.y*ml")]
        raise UserError(
            f"there is no file or example named '{spec}'. {did_you_mean(spec, [*examples, *files])}"
        )
    drafts = read_drafts(examples[spec], request)
    return None, [dataclasses.replace(draft, directory=Path.cwd()) for draft in drafts]

"""`plan`, and the arguments that it shares with `run`."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from runyard import recipes
from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.places import locations_in
from runyard.base.units import count, format_duration, format_size
from runyard.cli.completion import complete_specs
from runyard.cli.output import cell, command_line, format_table, json_option, print_json, visible
from runyard.cli.targets import on_option, target_named
from runyard.launch.backend.interface import backend_of
from runyard.spec.job import Job, Mount
from runyard.spec.target import Target
from runyard.spec.template import command_of, env_of
from runyard.spec.values import as_text, flatten

if TYPE_CHECKING:
    from runyard.plan.planner import Group, Plan
    from runyard.train.memory import Estimate

_TAKE_NO_MEMORY = {
    "train": dict.fromkeys(("seed", "steps", "epochs")),
    "optim": dict.fromkeys(("lr", "warmup_steps", "weight_decay")),
}


class JobCommand(click.Command):
    """Keeps the words after `--` apart from the others."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "[FILE | EXAMPLE]", "[KEY=VALUE]...", "[-- COMMAND...]"]


def takes_a_plan(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds what `run` and `plan` both take, and passes the function the `Plan` and the `Target`."""

    @click.argument("words", nargs=-1, shell_complete=complete_specs)
    @click.option(
        "--sweep", "sweeps", multiple=True, metavar="KEY=A,B", help="Try each value. May be repeated."
    )
    @click.option(
        "--max-trials", type=click.IntRange(min=1), metavar="N", help="Run at most N trials of a sweep."
    )
    @click.option(
        "--recipe",
        metavar="NAME",
        help="Run a recipe, such as gpt2 or module:Class, in place of the file's program, or with the "
        "flags after --.",
    )
    @click.option(
        "--config",
        "configs",
        multiple=True,
        metavar="NAME",
        help="Take this named config of a Graphcore file. May be repeated.",
    )
    @click.option(
        "--mount",
        "mounts",
        multiple=True,
        metavar="PATH=LOCAL",
        help="Let the job see LOCAL at the absolute PATH. End it in :rw or :ro for writable or read-only. "
        "May be repeated.",
    )
    @on_option("local")
    @functools.wraps(function)
    def with_plan(
        words: tuple[str, ...],
        sweeps: tuple[str, ...],
        max_trials: int | None,
        recipe: str | None,
        configs: tuple[str, ...],
        mounts: tuple[str, ...],
        on: str | None,
        **rest: Any,
    ) -> Any:
        from runyard.plan.planner import Invocation, make_plan
        from runyard.spec.secrets import Secrets
        from runyard.spec.target_file import default_notify

        has_spec = bool(words) and ("=" not in words[0] or os.path.isfile(words[0]))
        target = target_named(on or "local", Path(words[0]).parent if has_spec else None)
        invocation = Invocation(
            spec=words[0] if has_spec else None,
            command=click.get_current_context().meta["command"],
            overrides=words[has_spec:],
            sweeps=sweeps,
            max_trials=max_trials,
            recipe=recipe,
            notify=default_notify(Path(words[0]).parent if has_spec else None),
            python_path=_shells_python_path(target),
            may_fetch=click.get_current_context().command.name == "run",
            configs=[name for names in configs for name in names.split(",")],
            mounts=[*(f"{path}={local}" for path, local in target.mounts.items()), *mounts],
        )

        def own_recipe_jobs(*arguments: Any) -> list[Job]:
            from runyard.launch.job.own_recipe import own_recipe_jobs

            return own_recipe_jobs(Secrets.from_environment())(*arguments)

        made = make_plan(invocation, own_recipe_jobs)
        images = dict.fromkeys(job.image for job in made.jobs if job.image and not target.container)
        unused = [
            f"The image {image} is not used: the job runs in the current environment." for image in images
        ]
        if target.backend != "slurm" and (options := made.jobs[0].sbatch):
            unused.append(f"Only Slurm takes {' '.join(options)}.")
        for note in [*made.notes, *unused]:
            notice(f"note: {visible(note)}")
        return function(made, target, **rest)

    return with_plan


def _shells_python_path(target: Target) -> str | None:
    """PYTHONPATH says which code runs, so forks and restored copies need it too."""
    path = os.environ.get("PYTHONPATH", "")
    entries = [entry for entry in path.split(os.pathsep) if entry]
    if not entries or target.is_remote or target.container:  # these jobs do not get this shell's variables
        return None
    if not (target.setup or "RUNYARD_ATTEMPT" in os.environ):  # which have their own part in that variable
        return path
    from runyard.launch.project.capture import project_root

    root = project_root(Path.cwd())
    return path if any(Path(os.path.abspath(entry)).is_relative_to(root) for entry in entries) else None


@click.command(cls=JobCommand)
@takes_a_plan
@click.option("--as-yaml", is_flag=True, help="Print the same jobs as a job file in runyard's own form.")
@json_option
def plan(made: "Plan", target: Target, as_yaml: bool, as_json: bool) -> None:
    """Show the jobs that `run` would start with the same arguments, and start nothing.

    No data is read, so this works for a file whose data, variables or hardware are elsewhere.
    """
    from runyard.launch.job.prepare import prerequisite_of

    if as_yaml and as_json:
        raise UserError("give either --as-yaml or --json.")
    if as_yaml:
        from runyard.plan.as_yaml import native_yaml

        click.echo(native_yaml(made).encode(), nl=False)
    elif as_json:
        estimates = zip(made.jobs, _estimates(made.jobs), strict=True)
        print_json(
            [
                {**describe_job(job), "estimate": estimate, "prerequisite": first and describe_job(first)}
                for (job, estimate), first in zip(estimates, map(prerequisite_of, made.jobs), strict=True)
            ]
        )
    else:
        implied = {msgspec.json.encode(job): job for job in filter(None, map(prerequisite_of, made.jobs))}
        shown = [_format_job(job, " (runs first, unless it is done already)") for job in implied.values()]
        print("\n\n".join([*shown, *map(_format_group, made.groups)]))
        if sent := backend_of(target).render(made.groups):
            print(f"\n{sent}", end="")
    for item in [*made.missing, *_missing_on(target, made)]:
        notice(f"`run` still needs {visible(item)}")


def describe_job(job: Job) -> dict[str, Any]:
    return {
        "name": job.name,
        "description": job.description,
        "recipe": job.recipe,
        "command": command_of(job),
        "config": job.config,
        "env": env_of(job),
        "resources": {**msgspec.structs.asdict(job.resources), "gpus": job.resources.gpus or 0},
        "mounts": job.mounts,
        "image": job.image,
        "needs": job.needs,
    }


def job_facts(job: Job) -> list[tuple[str, str]]:
    """The job's keys that are set, but for its config, as lines for a person."""
    wanted, command = job.resources, command_of(job)
    resources = {
        "nodes": wanted.nodes if wanted.nodes > 1 else None,
        "gpus": wanted.gpus,
        "cpus": wanted.cpus,
        "processes": wanted.processes,
        "memory": wanted.memory and format_size(wanted.memory),
        "time": wanted.time and format_duration(wanted.time),
    }
    facts = [
        ("description", job.description),
        ("recipe", job.recipe or ""),
        *(("command", line) for line in (command_line(command).splitlines() if command else [])),
        ("resources", " ".join(f"{key}={value}" for key, value in resources.items() if value is not None)),
        *(("env", f"{name}={value}") for name, value in env_of(job).items()),
        *(("mount", f"{path} {_holding(mount)}") for path, mount in job.mounts.items()),
        ("image", job.image or ""),
        ("sbatch", " ".join(job.sbatch)),
        *(("notify", entry) for entry in job.notify),
        ("needs", ", ".join(job.needs)),
    ]
    return [(label, visible(text)) for label, text in facts if text]


def _holding(mount: Mount) -> str:
    kinds = [
        mount.source,
        mount.result and f"the result of {mount.result}",
        mount.secret,
        mount.output and "the run's output",
        mount.dataset and f"the dataset {mount.dataset}, not yet given",
    ]
    part = f", its part {mount.subpath}" if mount.subpath else ""
    mode = "" if mount.output else " (writable)" if mount.writable else " (read-only)"
    return f"= {next(filter(None, kinds), 'not yet given')}{part}{mode}"


def config_lines(config: dict[str, Any]) -> list[tuple[str, str]]:
    return [(visible(key), visible(as_text(value))) for key, value in flatten(config).items()]


def _estimates(jobs: list[Job]) -> Iterator["Estimate | None"]:
    """Trials that differ only in their seed, length or rates share one."""
    known: dict[bytes, Estimate | None] = {}
    for job in jobs:
        if job.recipe is None or job.has_own_recipe:  # only the worker may import a user's own recipe
            yield None
            continue
        sized = {name: job.config[name] | blanks for name, blanks in _TAKE_NO_MEMORY.items()}
        if (key := msgspec.json.encode([job.recipe, job.config | sized])) not in known:
            known[key] = recipes.config_class(job.recipe).model_validate(job.config).estimate()
        yield known[key]


def _estimate_lines(jobs: list[Job]) -> list[tuple[str, str]]:
    """Of the job that needs the most memory."""
    if not (estimates := list(filter(None, _estimates(jobs)))):
        return []
    most = max(estimates, key=lambda estimate: estimate.memory)
    which = " (the largest job)" if len(set(estimates)) > 1 else ""
    memory = f"about {format_size(most.memory)} with a micro-batch of {most.micro_batch_size}{which}"
    return [*([("parameters", f"{most.parameters:,}{which}")] if most.parameters else []), ("memory", memory)]


def _format_job(job: Job, remark: str = "") -> str:
    lines = job_facts(job) + _estimate_lines([job]) + config_lines(job.config)
    return f"{visible(job.name)}{remark}\n{format_table(None, lines, '  ')}"


def _format_group(group: "Group") -> str:
    first = group.jobs[0]
    if not group.is_sweep:
        return _format_job(first)
    keys = list(group.blueprint.parameters)
    commands = [command_line(command_of(job) or "").splitlines() for job in group.jobs]
    common = _common_start(commands)
    shared = [line for line in job_facts(first) if line[0] != "command"]
    shared += [("command", visible(line)) for line in commands[0][:common]]
    shared += _estimate_lines(group.jobs)
    shared += [line for line in config_lines(first.config) if line[0] not in keys]
    rows = [
        [
            str(number),
            visible(job.name),
            *(cell(as_text(trial[key])) for key in keys),
            visible("\n".join(lines[common:])),
        ]
        for number, (job, trial, lines) in enumerate(
            zip(group.jobs, group.trials, commands, strict=True), start=1
        )
    ]
    table = format_table(
        ["trial", "name", *keys, "then" if common else "command" if first.command else ""], rows
    )
    return "\n".join(
        filter(None, [f"A sweep of {count(len(rows), 'job')}", format_table(None, shared, "  "), table])
    )


def _common_start(commands: list[list[str]]) -> int:
    """How many lines all the commands begin with, such as their setup. The last line is never counted."""
    columns = zip(*(lines[:-1] for lines in commands), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def _missing_on(target: Target, made: "Plan") -> list[str]:
    missing, backend = [], backend_of(target)
    for job in (group.jobs[0] for group in made.groups):
        data = job.config["data"] if job.recipe and not job.has_own_recipe else None
        if data is not None and not any(locations_in(data)) and not data.get("shapes"):
            missing.append("data to train on: data.train=PATH")
        try:
            backend.check(job)
        except UserError as error:
            missing.append(f"another machine, or a change: {error}")
    return list(dict.fromkeys(missing))

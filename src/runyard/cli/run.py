"""`run`, `resume` and `fork`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.places import absolute, is_url
from runyard.cli.completion import complete_runs
from runyard.cli.output import json_option
from runyard.cli.plan import JobCommand, takes_a_plan
from runyard.cli.targets import on_option, target_of
from runyard.launch.backend.interface import refresh
from runyard.store.remote_homes import remote_homes
from runyard.store.repair import repair, repaired
from runyard.store.status import SETTLED, state_of

if TYPE_CHECKING:
    from runyard.plan.overrides import Override
    from runyard.plan.planner import Plan
    from runyard.spec.secrets import Secrets
    from runyard.spec.target import Target
    from runyard.store.home import Home
    from runyard.store.run import Run

_detach_option = click.option(
    "--detach", "-d", is_flag=True, help="Return at once; the runs continue without this terminal."
)
_code_option = click.option(
    "--code",
    type=click.Choice(["recorded", "current"]),
    default="recorded",
    help="Run the code as it was at submission (the default), or as it is today.",
)


@click.command(cls=JobCommand)
@takes_a_plan
@click.option("--again", is_flag=True, help="Repeat trials that have already succeeded.")
@click.option("--in-place", is_flag=True, help="Run in the project's own folder, not in a private copy.")
@click.option("--interactive", "-i", is_flag=True, help="Give the job this terminal, for pdb and prompts.")
@_detach_option
@json_option
def run(
    made: "Plan",
    target: "Target",
    again: bool,
    in_place: bool,
    interactive: bool,
    detach: bool,
    as_json: bool,
) -> int:
    """Run a job file, a packaged example, or the command after `--`.

    KEY is a config key such as optim.lr, or a job key such as resources.gpus. `runyard settings` lists
    the keys, `runyard init` the examples, and `runyard plan` shows the jobs without starting them.

    \b
      runyard run gpt2-tiny data.train=book.txt
      runyard run job.yaml optim.lr=1e-4 --sweep train.seed=1,2,3
      runyard run --sweep lr=1e-4,3e-4 -- python train.py --lr 3e-4
    """
    from runyard.cli.foreground import carry_out
    from runyard.cli.piped_input import refuse_piped_input
    from runyard.launch.submit.run import pending_in_order, submit
    from runyard.launch.submit.submission import Submission
    from runyard.store.home import Home

    terminal = _terminal_for(made, target, detach) if interactive else None
    refuse_piped_input(made.jobs)
    submission = Submission(Home.find(), made.secrets, target, terminal)
    if target.is_remote:
        from runyard.launch.ssh.submit import start

        start(submission, made, again=again, in_place=in_place)
    else:
        refresh(submission.home)
        in_order = pending_in_order(submission, made, again=again)
        if remote_homes(submission.home.path):
            from runyard.launch.ssh.submit import bring_named_runs

            bring_named_runs(submission.home, in_order)
        submit(submission, in_order, in_place=in_place)
    return carry_out(submission, detached=detach, as_json=as_json)


def _terminal_for(made: "Plan", target: "Target", detach: bool) -> str:
    if detach or not target.is_local:
        raise UserError(
            "--interactive runs a job here and now, so it cannot be used with --detach or a cluster."
        )
    if len(made.jobs) > 1 or made.jobs[0].needs or made.groups[0].is_sweep:
        raise UserError(
            "--interactive gives the terminal to one job, so it cannot be used with a sweep or `needs`."
        )
    if not os.isatty(0):
        raise UserError("--interactive needs a terminal, and standard input is not one.")
    return os.ttyname(0)


@click.command()
@click.argument("words", metavar="RUN... [KEY=VALUE]...", nargs=-1, shell_complete=complete_runs)
@click.option("--max-trials", type=click.IntRange(min=1), metavar="N", help="Enlarge a sweep to N trials.")
@click.option(
    "--sweep", "added", multiple=True, metavar="KEY=A,B", help="Enlarge a sweep with more values of a key."
)
@_code_option
@click.option(
    "--force", is_flag=True, help="Take over a run that still looks alive, as on a host that has hung."
)
@on_option("where it last ran")
@_detach_option
@json_option
def resume(
    words: tuple[str, ...],
    max_trials: int | None,
    added: tuple[str, ...],
    code: str,
    force: bool,
    on: str | None,
    detach: bool,
    as_json: bool,
) -> int:
    """Continue runs, or finish or enlarge a sweep.

    A recipe continues from its last checkpoint, with exactly the result of an uninterrupted run. A command
    continues as `resume:` in its job file says. Without that key, Trainer and Lightning scripts continue
    from their checkpoints, and any other command starts over.

    KEY=VALUE may change resources, the micro-batch or the parallel layout, or make the run longer; to change
    what it computes, use `fork`. RUN may also be a run's train.model_dir, such as gs://bucket/run0.
    """
    from runyard.cli.foreground import carry_out
    from runyard.cli.piped_input import refuse_piped_input
    from runyard.launch.submit.resume import ResumeOptions
    from runyard.launch.submit.resume_sweep import resume_all
    from runyard.launch.submit.submission import Submission

    references, home, secrets, overrides = _begin(words)
    options = ResumeOptions(overrides, current_code=code == "current", force=force)
    references = [_brought_home(reference, home) for reference in references]
    sweeps = [sweep for reference in references if (sweep := home.sweep(reference))]
    if (max_trials or added) and len(sweeps) != 1:
        raise UserError(
            "--max-trials and --sweep enlarge one sweep; name it, as in: runyard resume s1 --max-trials 20"
        )
    runs = home.select(reference for reference in references if home.sweep(reference) is None)
    if len(runs) == 1 and not sweeps:
        repair(runs[0])
    runs = repaired(runs)
    trials = repaired(run for sweep in sweeps for run in home.existing(sweep.record().runs))
    unfinished = [run for run in (*runs, *trials) if state_of(run).status not in SETTLED]
    refuse_piped_input(run.record().job for run in unfinished or runs)
    submission = Submission(home, secrets, target_of(unfinished or runs or trials[-1:], on))
    if submission.target.is_remote:
        from runyard.launch.ssh.submit import resume as resume_there

        resume_there(submission, runs, sweeps, options, max_trials, added)
    else:
        _bring_home(home, [*runs, *trials])
        resume_all(submission, runs, sweeps, options, max_trials, added)
    return carry_out(submission, detached=detach, as_json=as_json)


class _ForkCommand(JobCommand):
    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "RUN", "[KEY=VALUE]...", "[-- WORD...]"]


@click.command(cls=_ForkCommand)
@click.argument("words", nargs=-1, shell_complete=complete_runs)
@click.option("--at", metavar="STEP", help="Continue from a recipe's checkpoint: a step, last or best.")
@click.option(
    "--sweep", "sweeps", multiple=True, metavar="KEY=A,B", help="Make a fork for each value. May be repeated."
)
@click.option("--with-files", is_flag=True, help="Start among copies of the files that a command wrote.")
@_code_option
@on_option("where it last ran")
@_detach_option
@json_option
def fork(
    words: tuple[str, ...],
    at: str | None,
    sweeps: tuple[str, ...],
    with_files: bool,
    code: str,
    on: str | None,
    detach: bool,
    as_json: bool,
) -> int:
    """Start a new run with another run's settings and code, from the beginning or from a checkpoint.

    \b
      runyard fork 29 lr=1e-4
      runyard fork 29 optim.lr=1e-4 --at 1000
      runyard fork 29 --sweep seed=2,3,4
      runyard fork 29 -- --dropout 0.1    # adds words to the command
    """
    from runyard.cli.foreground import carry_out
    from runyard.cli.piped_input import refuse_piped_input
    from runyard.launch.submit.fork import fork_run
    from runyard.launch.submit.submission import Submission

    references, home, secrets, overrides = _begin(words, sweeps)
    if len(references) > 1:
        raise UserError(f"'{references[1]}' is not KEY=VALUE; fork takes one run.")
    parent, added = home.run(references[0]), click.get_current_context().meta["command"]
    refuse_piped_input([parent.record().job])
    submission = Submission(home, secrets, target_of([parent], on))
    is_current = code == "current"
    if submission.target.is_remote:
        from runyard.launch.ssh.submit import fork as fork_there

        fork_there(
            submission, parent, overrides, added, at=at, current_code=is_current, with_files=with_files
        )
    else:
        _bring_home(home, [parent], only_needs=at is None and not with_files)
        fork_run(submission, parent, overrides, added, at=at, current_code=is_current, with_files=with_files)
    return carry_out(submission, detached=detach, as_json=as_json)


def _bring_home(home: "Home", runs: list["Run"], *, only_needs: bool = False) -> None:
    """Those that are behind ssh, and what they need, to go on from here."""
    if remote_homes(home.path):
        from runyard.launch.ssh.manage import bring_home

        needed = home.existing(
            {one for run in runs for found in run.record().needs.values() for one in found}
        )
        bring_home(needed + [run for run in runs if not only_needs or run.record().weights])


def _brought_home(reference: str, home: "Home") -> str:
    """A `model_dir` in place of a run is copied into the home, as a run that goes on from it."""
    if not (is_url(reference) or (os.sep in reference and os.path.isdir(reference))):
        return reference
    from runyard.store.remote import download_run

    run = download_run(absolute(reference, Path.cwd()), home)
    notice(f"Run {run.id} continues {reference}.")
    return str(run.id)


def _begin(
    words: tuple[str, ...], sweeps: tuple[str, ...] = ()
) -> tuple[list[str], "Home", "Secrets", list["Override"]]:
    """The first word always names a run, since a trial's name can hold `=`."""
    from runyard.plan.overrides import Override, parse_overrides, parse_sweep
    from runyard.plan.planner import conceal
    from runyard.spec.secrets import Secrets
    from runyard.store.home import Home

    if not words:
        raise UserError("name a run: its number, its name or `last`.")
    secrets, home = Secrets.from_environment(), Home.find()
    refresh(home)
    swept = [Override(f"job.sweep.parameters.{item.key}", item.value) for item in map(parse_sweep, sweeps)]
    overrides = conceal([*swept, *parse_overrides([word for word in words[1:] if "=" in word])], secrets)
    references = [words[0], *(word for word in words[1:] if "=" not in word)]
    return references, home, secrets, overrides

"""`track`."""

from typing import get_args

import click

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.cli.completion import runs_argument
from runyard.launch.trackers.process import lacking, send_afterwards
from runyard.spec.job import Tracker
from runyard.spec.secrets import Secrets
from runyard.store.home import Home
from runyard.store.status import LIVE, state_of


@click.command()
@runs_argument(required=True)
@click.option(
    "--to",
    "names",
    type=click.Choice(get_args(Tracker)),
    multiple=True,
    help="The tracker; by default, those under `track:` in the job. May be repeated.",
)
def track(references: tuple[str, ...], names: tuple[str, ...]) -> int:
    """Copy runs' metrics and samples to TensorBoard or Weights & Biases, and print where each copy is."""
    secrets = Secrets.from_environment()
    jobs = {run: run.record().job for run in Home.find().select(references)}
    for run, job in jobs.items():
        if not names and not job.track:
            raise UserError(f"run {run.id} names no tracker; add --to tensorboard or --to wandb.")
        for name in names or job.track:
            if problem := lacking(name):
                raise UserError(problem)
            if name in job.track and state_of(run).status in LIVE:
                raise UserError(f"run {run.id} has not ended, and is already being sent to {name}.")
    failed = False
    for run, job in jobs.items():
        report = send_afterwards(run.latest(), job, names or job.track, secrets)
        for place in report.places:
            print(place)
        for problem in report.problems:
            notice(f"run {run.id}: {secrets.scrub(problem)}.")
        failed = failed or bool(report.problems)
    return int(failed)

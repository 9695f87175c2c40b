"""`wait`, `cancel`, `tag` and `note`."""

import time

import click

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.cli.completion import complete_runs, runs_argument
from runyard.cli.output import json_option, visible
from runyard.launch.backend.interface import refresh
from runyard.spec.secret_files import redact
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.home import Home
from runyard.store.records import Labels
from runyard.store.remote_homes import remote_homes
from runyard.store.status import LIVE, state_of, summarize, summarize_all

_POLL_SECONDS = 0.1
_TIMED_OUT = 124  # as timeout(1) exits


@click.command()
@runs_argument(required=False)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Give up after this long, with exit code 124.",
)
@json_option
def wait(references: tuple[str, ...], timeout: float | None, as_json: bool) -> int:
    """Wait until runs have ended; with none named, all that are live. Exits 0 only if all succeeded."""
    from runyard.cli.foreground import conclude, ending
    from runyard.launch.backend.wait import await_notices

    refresh(home := Home.find())
    runs = (
        home.select(references)
        if references
        else [item.run for item in summarize_all(home.runs()) if item.state.status in LIVE]
    )
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    for run in runs:
        while (status := state_of(run).status) in LIVE:
            if time.monotonic() >= deadline:
                notice(f"Run {run.id} is still {status}.")
                return _TIMED_OUT
            time.sleep(_POLL_SECONDS)
            refresh(home)
        notice(ending(summarize(run)))
    await_notices(home, runs)
    sweeps = [sweep for reference in references if (sweep := home.sweep(reference))]
    return int(not conclude(runs, sweeps, as_json=as_json))


@click.command()
@runs_argument(required=True)
def cancel(references: tuple[str, ...]) -> None:
    """End queued or running runs, and wait until their processes are gone. A recipe saves first."""
    from runyard.launch.backend.wait import cancel_and_wait

    runs = here = (home := Home.find()).select(references)
    live = [run for run in runs if state_of(run).status in (*LIVE, "lost")]
    if remote_homes(home.path):
        from runyard.launch.ssh import manage

        here = manage.cancel(runs)
    cancel_and_wait(home, here)
    for run in live or runs[:20]:
        notice(f"run {run.id} {'is' if live else 'had already ended:'} {state_of(run).status}")


@click.command()
@click.argument("reference", metavar="RUN", shell_complete=complete_runs)
@click.argument("tags", metavar="[TAG]...", nargs=-1)
@click.option("--remove", is_flag=True, help="Remove the tags.")
def tag(reference: str, tags: tuple[str, ...], remove: bool) -> None:
    """Add tags to runs, for `ls --tag` and `table --tag`. With none, print their tags."""
    if "" in tags:
        raise UserError("a tag cannot be empty.")
    if not remove and any(redact(name, Secrets.from_environment()) != name for name in tags):
        raise UserError("a tag cannot hold a secret.")
    for summary in summarize_all(Home.find().select([reference])):
        kept = (
            [name for name in summary.tags if name not in tags]
            if remove
            else list(dict.fromkeys([*summary.tags, *tags]))
        )
        if kept != summary.tags:
            records.write(summary.run.path / "labels.json", Labels(tags=kept, notes=summary.notes))
        print(f"run {summary.run.id}: {visible(', '.join(kept)) or 'no tags'}")


@click.command()
@click.argument("reference", metavar="RUN", shell_complete=complete_runs)
@click.argument("words", metavar="[TEXT]...", nargs=-1)
@click.option("--clear", is_flag=True, help="Remove the earlier notes.")
def note(reference: str, words: tuple[str, ...], clear: bool) -> None:
    """Add a note to runs. With no text, print their notes."""
    added = [redact(" ".join(words), Secrets.from_environment())] if words else []
    for summary in summarize_all(Home.find().select([reference])):
        notes = ([] if clear else summary.notes) + added
        if notes != summary.notes:
            records.write(summary.run.path / "labels.json", Labels(tags=summary.tags, notes=notes))
        for text in notes:
            print(f"run {summary.run.id}: {visible(text)}")

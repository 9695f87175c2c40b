"""`files`."""

import os

import click

from runyard.base.console import notice
from runyard.base.units import count, format_size
from runyard.cli.completion import complete_runs
from runyard.cli.output import format_table, json_option, print_json, short_path, visible
from runyard.store.home import Home
from runyard.store.privacy import why_closed
from runyard.store.remote_homes import RemoteHome
from runyard.store.run import Run
from runyard.store.run_files import written_files

_NAMED_AT_THE_END = 3


@click.command()
@click.argument("reference", metavar="RUN", shell_complete=complete_runs)
@click.option(
    "--attempt", type=click.IntRange(min=1), help="List an earlier attempt's files, if the run started over."
)
@json_option
def files(reference: str, attempt: int | None, as_json: bool) -> None:
    """List the files that a run wrote, and where they are.

    Another command can read one as run:RUN/PATH.
    """
    run = Home.find().run(reference)
    chosen = [one for one in run.attempts() if one.number == attempt]
    if attempt is not None and not chosen:
        raise click.BadParameter(f"run {run.id} has no attempt {attempt}.", param_hint="--attempt")
    written = written_files(run, *chosen)
    if not chosen and (remote := RemoteHome.holding(run.latest())):
        from runyard.launch.ssh.manage import files_of

        written = files_of(remote, run) or written
    if closed := why_closed(run):
        notice(f"note: {closed}")
    if as_json:
        print_json([{"path": one.path, "size": one.size, "location": str(one.location)} for one in written])
    elif written:
        rows = [
            (visible(one.path), format_size(one.size), visible(short_path(one.location))) for one in written
        ]
        print(format_table(["path", "size", "location"], rows))
    elif not closed:
        notice(f"Run {run.id} has no files of its own. {_why_none(run)}".strip())


def what_it_wrote(run: Run) -> str | None:
    """One line, for a run's end."""
    written = sorted(written_files(run), key=lambda one: -one.size)
    if not written:
        return None
    size = format_size(sum(one.size for one in written))
    names = ", ".join(visible(one.path) for one in written[:_NAMED_AT_THE_END])
    more = ", ..." if len(written) > _NAMED_AT_THE_END else ""
    folder = visible(short_path(os.path.commonpath([one.location.parent for one in written])))
    amount = f"{count(len(written), 'file')}, {size}"
    return f"It wrote {amount}, under {folder}: {names}{more} (runyard files {run.id})"


def _why_none(run: Run) -> str:
    record = run.record()
    if record.job.recipe is not None:
        return f"`runyard show {run.id}` lists its checkpoints."
    return "It ran in place, in the project." if record.code and record.code.snapshot is None else ""

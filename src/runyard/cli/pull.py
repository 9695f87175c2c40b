"""`pull`."""

import click

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.cli.completion import complete_runs
from runyard.cli.output import visible
from runyard.store.home import Home
from runyard.store.remote_homes import remote_homes


@click.command()
@click.argument("reference", metavar="[RUN]", required=False, shell_complete=complete_runs)
@click.argument("paths", metavar="[PATH]...", nargs=-1)
def pull(reference: str | None, paths: tuple[str, ...]) -> None:
    """Fetch the files and checkpoints of runs that are on another machine into their folders here.

    PATH is a file, a folder or a glob, as the job named it, and each file's new place is printed.
    With no RUN, it signs in to each machine that has live runs, and only updates their records.

    \b
      runyard pull last out/best.pt
      runyard pull s3
    """
    from runyard.launch.backend.interface import refresh
    from runyard.launch.ssh import manage

    home = Home.find()
    if reference is None:
        for remote in remote_homes(home.path):
            if remote.open_names():
                manage.pull(remote, [])
        return
    if not home.numbered(int(reference) if reference.isdecimal() else 0):
        refresh(home)
    runs = home.select([reference])
    if not (found := manage.by_remote(runs)):
        raise UserError(f"run {runs[0].id} last ran on this machine, so its files are in {runs[0].folder}.")
    for remote, held in found.items():
        places = manage.pull(remote, held, paths)
        for place in places if paths else [run.path for run in held]:
            print(visible(str(place)))
    if here := len(runs) - len({run.id for held in found.values() for run in held}):
        notice(f"{here} of these runs last ran on this machine, and had nothing to fetch.")

"""`restore`."""

from pathlib import Path

import click

from runyard.base.console import notice
from runyard.cli.completion import complete_runs
from runyard.cli.output import visible
from runyard.launch.submit.restore import restore_run
from runyard.store.home import Home


@click.command()
@click.argument("reference", metavar="RUN", shell_complete=complete_runs)
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
def restore(reference: str, folder: Path) -> None:
    """Write a run's code, command and pinned requirements to a new folder, to repeat it without runyard.

    DIR gets code/, requirements.txt and run.sh. The top of run.sh says what else the job needs.
    """
    for note in restore_run(Home.find().run(reference), folder):
        notice(f"note: {visible(note)}")
    notice(f"To repeat it, in {folder}: pip install -r requirements.txt && ./run.sh")
    print(folder)

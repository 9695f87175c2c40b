"""`rm`, `gc`, `pack` and `import`."""

import functools
import sys
from pathlib import Path

import click

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import check_holds_no_mount, remove_tree
from runyard.base.places import absolute, cache_dir
from runyard.base.units import count, format_size
from runyard.cli.completion import complete_runs, runs_argument
from runyard.cli.output import format_table, json_option, print_json, visible
from runyard.launch.backend.interface import refresh
from runyard.launch.host.process_tree import processes_of
from runyard.launch.job.secret_search import search_later
from runyard.launch.project.fingerprints import named_paths
from runyard.launch.project.workspace import Workspace
from runyard.spec.values import without
from runyard.store import cleanup
from runyard.store.cleanup import Waste
from runyard.store.home import Home
from runyard.store.pack import pack as write_pack
from runyard.store.pack import unpack
from runyard.store.privacy import refuse_closed
from runyard.store.records import Code, DamagedRecord, RunRecord, pass_over
from runyard.store.remote_homes import remote_homes
from runyard.store.run import Run
from runyard.store.status import LIVE, Summary, state_of, summarize_all
from runyard.store.sweeps import Sweep

_ARCHIVES = (".tar", ".gz", ".tgz", ".zip", ".pack", ".runyard")


@click.command()
@runs_argument(required=True)
@click.option("--yes", "-y", is_flag=True, help="Do not ask before removing several runs.")
@click.option("--force", "-f", is_flag=True, help="Also remove runs that others read or you added to.")
def rm(references: tuple[str, ...], yes: bool, force: bool) -> None:
    """Remove runs for good. A live run is refused, links are never followed, and forks are unharmed."""
    refresh(home := Home.find())
    sweeps = [sweep for reference in references if (sweep := home.sweep(reference))]
    doomed = {run.id: run for run in home.select(word for word in references if home.sweep(word) is None)}
    doomed |= {run.id: run for run in _only_in(sweeps, home)}
    for run in doomed.values():
        refuse_closed(run)
        _check_removable(run)
        if not force and (added := cleanup.added_to(run)):
            raise UserError(
                f"{added[0]} was put there after run {run.id} ended, so nothing was removed. "
                "Move it away, or add --force."
            )
    for other in summarize_all(home.runs()):
        read = [number for number in _runs_read_by(other.record, home) if number in doomed]
        if read and other.run.id not in doomed and (other.state.status in LIVE or not force):
            remedy = "Wait for it" if other.state.status in LIVE else "Remove both, or add --force"
            raise UserError(
                f"run {other.run.id} reads run {read[0]}'s files, so nothing was removed. {remedy}."
            )
    if len(doomed) > 1 and not (yes or force) and sys.stdin.isatty():
        click.confirm(f"Remove {count(len(doomed), 'run')} for good?", abort=True, err=True)
    if remote_homes(home.path):
        from runyard.launch.ssh.manage import remove

        remove(home.path, list(doomed.values()), sweeps, force=force)
    for path in [*(run.path for run in doomed.values()), *(sweep.path for sweep in sweeps)]:
        remove_tree(path)
    notice(f"Removed {count(len(doomed), 'run')}.")


def _only_in(sweeps: list[Sweep], home: Home) -> list[Run]:
    """Their trials, but for those that another sweep also uses."""
    if not sweeps:  # so that a damaged sweep holds up no other removal
        return []
    others = {number for sweep in home.sweeps() if sweep not in sweeps for number in sweep.record().runs}
    listed = {number for sweep in sweeps for number in sweep.record().runs}
    if listed & others:
        notice(f"Keeping {count(len(listed & others), 'run')} that another sweep also uses.")
    return [item.run for item in summarize_all(home.existing(listed - others)) if item.record.trial]


def _runs_read_by(record: RunRecord, home: Home) -> list[int]:
    """The runs that it needs, and those with a file that it names and has no links of its own to."""
    job = record.job.but(config=functools.reduce(without, record.weights, record.job.config))
    declared = (absolute(entry, Path(job.directory)) for entry in job.inputs or ())
    mounted = (mount.source for mount in job.mounts.values() if mount.source)
    paths = [Path(path) for path in (*named_paths(job), *declared, *mounted)]
    folders = [path.relative_to(home.path).parts[0] for path in paths if home.path in path.parents]
    needed = [number for numbers in record.needs.values() for number in numbers]
    return needed + [int(name) for name in folders if name.isdecimal()]


def _check_removable(run: Run) -> None:
    if not run.is_ours():
        raise UserError(f"{run.folder} is not a run; nothing was removed.")
    check_holds_no_mount(run.path)
    try:
        status = state_of(run).status
    except DamagedRecord:
        status = "lost"
    if status == "lost" and processes_of(attempt.folder for attempt in run.attempts()):
        status = "running"
    if status in LIVE:
        raise UserError(
            f"run {run.id} is {status}, so nothing was removed. Stop it first: runyard cancel {run.id}"
        )


@click.command()
@runs_argument(required=False)
@click.option("--dry-run", "-n", is_flag=True, help="Only show what would be freed.")
@click.option(
    "--all-checkpoints",
    is_flag=True,
    help="Also remove the last and the best; the runs' models are then gone.",
)
@json_option
def gc(references: tuple[str, ...], dry_run: bool, all_checkpoints: bool, as_json: bool) -> None:
    """Free space. Records, logs, metrics, outputs and live runs are left alone.

    It removes all checkpoints except each run's last and best, and the unchanged code in working folders.
    With no RUN, it also removes the snapshots of removed runs, and cached downloads and prepared data.
    It also searches a killed job's files for secrets, and opens the others to your colleagues.
    """
    home = Home.find()
    if all_checkpoints and not references:
        raise UserError("--all-checkpoints removes trained models, so name the runs that it applies to.")
    summaries = summarize_all(home.select(references) if references else home.runs())
    found = []
    for summary in summaries:
        if not dry_run and _has_stopped_writing(summary):
            search_later(summary.run, lambda said: notice(f"note: {said}"))
        if summary.state.status not in (*LIVE, "lost"):
            found.append(cleanup.old_checkpoints(summary, everything=all_checkpoints))
            if (code := summary.record.code) is not None and code.snapshot is not None:
                found.append(Waste("code copies", "in working folders", _code_copies(summary.run, code)))
    if not references:
        found += [
            cleanup.unused_snapshots(home),
            cleanup.leftovers(home),
            *cleanup.cached_data(cache_dir(), home, summaries),
        ]
    sizes: dict[tuple[str, str], int] = {}
    for waste in [waste for waste in found if waste.paths]:
        sizes[waste.kind, waste.label] = sizes.get((waste.kind, waste.label), 0) + cleanup.size_of(
            waste.paths
        )
        if not dry_run:
            waste.remove()
    if as_json:
        print_json([{"kind": kind, "what": label, "bytes": size} for (kind, label), size in sizes.items()])
        return
    if sizes:
        print(
            format_table(
                None, [(kind, visible(label), format_size(size)) for (kind, label), size in sizes.items()]
            )
        )
    print(f"{'Would free' if dry_run else 'Freed'} {format_size(sum(sizes.values()))}.")


def _has_stopped_writing(summary: Summary) -> bool:
    """A job that is lost on another host may still be running."""
    if summary.state.status != "lost":
        return summary.state.status not in LIVE
    start = summary.run.latest().start()
    return start is None or (start.supervisor.is_local and start.supervisor.find() is None)


def _code_copies(run: Run, code: Code) -> list[Path]:
    """None if its snapshot is damaged, since they may then be all that is left of its code."""
    try:
        return Workspace(run, code).untouched_copies()
    except DamagedRecord as error:
        pass_over(str(error))
        return []


@click.command()
@click.argument("references", metavar="RUN... [FILE]", nargs=-1, required=True, shell_complete=complete_runs)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The tar file to write, by default run-N.tar; compressed if it ends in .gz.",
)
@click.option("--with-data", is_flag=True, help="Add a recipe's data files.")
def pack(references: tuple[str, ...], output: Path | None, with_data: bool) -> None:
    """Write runs or sweeps, with checkpoints, outputs and code, to one file for a colleague to resume."""
    if output is None and len(references) > 1 and references[-1].endswith(_ARCHIVES):
        references, output = references[:-1], Path(references[-1])
    home = Home.find()
    runs = home.select(references)
    if remote_homes(home.path):
        from runyard.launch.ssh.manage import bring_home

        bring_home(runs)
    sweeps = list(dict.fromkeys(filter(None, map(home.sweep, references))))
    output = output or Path(f"run-{runs[0].id}.tar")
    if output.exists():
        raise UserError(f"{output} already exists; name another file with -o.")
    if not output.parent.is_dir():
        raise UserError(f"there is no folder {output.parent}.")
    for summary in summarize_all(runs):
        refuse_closed(summary.run)
        if summary.state.status not in LIVE and (workspace := Workspace.of(summary.run, summary.record.code)):
            workspace.detach_excluded()  # a killed attempt leaves attached data and revealed secrets behind
    packed = write_pack(runs, sweeps, output, with_data=with_data)
    notice(f"Packed {count(len(packed), 'run')}, {format_size(output.stat().st_size)}.")
    print(output)


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
def import_(file: Path) -> None:
    """Add the runs of a pack, or of an UnsupervisedMT train.log, to this home, and print their numbers.

    Importing runs nothing. Resuming runs the pack's code, so trust it as you would any script.
    """
    from runyard.recipes.umt.importing import import_log, is_umt_log

    home = Home.find()
    is_log = file.is_file() and is_umt_log(file)
    runs, sweeps = (import_log(file, home), []) if is_log else unpack(file, home)
    for run in runs:
        notice(f"Imported {visible(run.record().job.name)} as run {run.id}.")
        print(run.id)
    for sweep in sweeps:
        notice(f"Imported the sweep {visible(sweep.record().name)} as {sweep.label}.")

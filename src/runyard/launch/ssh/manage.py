"""What commands do to runs that are on another machine: cancel, remove and pull them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import file_stamp
from runyard.base.units import count, format_size
from runyard.launch.ssh import mirror, transfer
from runyard.launch.ssh.connection import LinkError
from runyard.launch.ssh.messages import Cancel, Done, ListFiles, Listing, Remove
from runyard.launch.ssh.session import session
from runyard.store.remote_homes import RemoteHome, remote_homes
from runyard.store.run import Run
from runyard.store.run_files import WrittenFile
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Sweep


def by_remote(runs: Iterable[Run]) -> dict[RemoteHome, list[Run]]:
    """Where each is, or may be since a link was cut. Those that are here are left out."""
    found = defaultdict(list)
    for run in runs:
        holder = RemoteHome.holding(run.latest())
        for remote in remote_homes(run.path.parent):
            if remote == holder or remote.is_open(run):
                found[remote].append(run)
    return found


def cancel(runs: list[Run]) -> list[Run]:
    """Returns those that are this machine's to cancel."""
    for remote, held in by_remote(runs).items():
        if numbers := [run.id for run in held if remote.is_open(run) or state_of(run).status == "lost"]:
            with session(remote) as link:
                link.ask(Cancel(numbers), Done)
                mirror.update(link, numbers)
    return [run for run in runs if RemoteHome.holding(run.latest()) is None]


def files_of(remote: RemoteHome, run: Run) -> list[WrittenFile]:
    """With the places that `pull` gives them. None are known while the machine does not answer."""
    try:
        with session(remote, patience=mirror.patience_for(remote)) as link:
            written = link.ask(ListFiles(run.id, []), Listing).written
    except LinkError as error:
        notice(f"warning: {error}\nOnly what has been pulled is listed.")
        return []
    files = [WrittenFile(name, size, run.path / place) for name, (size, place) in written.items()]
    if absent := sum(file_stamp(file.location)[0] != file.size for file in files):
        notice(f"{count(absent, 'file')} only on {link.target.name} so far. To fetch: runyard pull {run.id}")
    return files


def remove(home: Path, runs: list[Run], sweeps: list[Sweep], *, force: bool) -> None:
    """Their folders on each machine where they ran, or were copied to."""
    holders = {run.id: {RemoteHome.holding(attempt) for attempt in run.attempts()} for run in runs}
    for remote in remote_homes(home):
        # Under another number, that machine may have a run that one of its jobs submitted.
        there = [
            run.id for run in runs if remote in holders[run.id] or remote.is_open(run) or remote.has_copy(run)
        ]
        if not there:
            continue
        whole = [sweep.number for sweep in sweeps if not set(there).isdisjoint(sweep.record().runs)]
        try:
            with session(remote) as link:
                link.ask(Remove(there, whole), Done)
        except LinkError as error:
            if not force:
                raise LinkError(f"{error}\nNothing was removed. --force removes only what is here.") from None
            notice(f"warning: {error}\nThe runs' folders stay in {remote.record().base}/runs there.")
        for name in (*(str(run.id) for run in runs), *(sweep.label for sweep in sweeps)):
            remote.close(name)


def pull(remote: RemoteHome, runs: list[Run], wanted: Sequence[str] = ()) -> list[Path]:
    """Records first, since files mean what the records say. Returns where the wanted files are."""
    places = []
    with session(remote) as link:
        mirror.update(link, [run.id for run in runs])
        for run in runs:
            if RemoteHome.holding(run.latest()) == remote:
                found, size = transfer.pull(link, run, wanted)
                places += found
                if size:
                    notice(f"Pulled {format_size(size)} of run {run.id} from {link.target.name}.")
    return places


def bring_home(runs: list[Run], unless_on: RemoteHome | None = None) -> None:
    """All of each, as it ended, so that it can go on or be read elsewhere."""
    for remote, found in by_remote(runs).items():
        held = [run for run in found if not transfer.is_home(remote, run)]
        if remote == unless_on or not held:
            continue
        with session(remote) as link:
            mirror.update(link, [run.id for run in held])
        if live := [run for run in held if state_of(run).status in LIVE]:
            raise UserError(
                f"run {live[0].id} is still {state_of(live[0]).status} on {link.target.name}. "
                "Wait for it, or cancel it."
            )
        pull(remote, held)

"""Moves a run's files and checkpoints between this machine and the other."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from runyard.base.console import notice
from runyard.base.errors import RunyardError
from runyard.base.files import file_stamp, remove_tree, sync, walk_files
from runyard.base.readers import restrict
from runyard.launch.job.secret_search import close_folders, search_later
from runyard.launch.project.workspace import Workspace
from runyard.launch.ssh.messages import Adopt, Done, ListFiles, Listing, Receive, Room, SweepNews
from runyard.launch.ssh.mirror import is_mirrored, sweep_files
from runyard.launch.ssh.paths import Paths, record_kind
from runyard.launch.ssh.session import Session
from runyard.store import records
from runyard.store.records import Record
from runyard.store.remote_homes import RemoteHome
from runyard.store.run import Attempt, Run
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Sweep

_THE_JOBS = ("tree", "output")


class _Final(Record, kw_only=True):
    """What has come since an attempt ended. It may be the only copy, once a quota or a purge has struck."""

    files: list[str] = []
    is_whole: bool = False


def pull(link: Session, run: Run, wanted: Sequence[str] = ()) -> tuple[list[Path], int]:
    """Returns where the wanted files are, and the bytes that had to come.

    Each file arrives beside the run first, so a cut leaves no half of one in it, and loses no progress.
    """
    with link.remote.turn(f"pull-{run.id}"):
        has_ended = state_of(run).status not in LIVE
        final_path = _final_path(link.remote, run)
        final = records.read_if_whole(final_path, _Final) or _Final()
        found = link.ask(ListFiles(run.id, list(wanted)), Listing)
        _drop_unknown_attempts(run, found)
        for name in (*found.files, *found.links, *found.folders):
            _check_inside(name, found)
        due = [name for name, stamp in found.files.items() if not _is_same(run.path / name, stamp)]
        incoming = link.remote.path / "incoming" / str(run.id)
        if due:
            incoming.mkdir(parents=True, exist_ok=True)
            restrict(incoming.parent, "owner")
            far = f"{link.base}/runs/{run.id}"
            link.connection.copy(incoming, far, due, upward=False, options=["--partial", "--ignore-times"])
        if not (wanted or final.is_whole):
            _remove_stale(run, {*found.files, *found.links, *final.files})
        for name in found.folders:
            _make_folder(run, name)
        if due:  # they were not searched for tokens there, where no one else can enter the home
            for name in due:
                _make_folder(run, os.path.dirname(name))
            close_folders(run.latest())
        # A checkpoint's manifest comes last, as it did there.
        for name in sorted(due, key=lambda name: name.endswith("manifest.json")):
            if (incoming / name).is_file():
                sync(incoming / name)
                if (incoming / name).stat().st_size == found.files[name][0]:
                    os.utime(incoming / name, ns=(found.files[name][1],) * 2)
                (incoming / name).replace(_make_room(run, name))
        for name, target in found.links.items():
            (path := _make_room(run, name)).unlink(missing_ok=True)
            path.symlink_to(target)
        if has_ended and not (wanted and final.is_whole):
            kept = sorted(name for name in {*final.files, *found.files} if (run.path / name).exists())
            records.write(final_path, _Final(files=kept, is_whole=not wanted))
        remove_tree(incoming)
        if has_ended:
            search_later(run, lambda said: notice(f"note: {said}"))
    return [run.path / name for name in found.named], sum(found.files[name][0] for name in due)


def is_home(remote: RemoteHome, run: Run) -> bool:
    """Whether it has ended there, and all its files have been pulled and are still here."""
    if remote.is_open(run):
        return False
    final = records.read_if_whole(_final_path(remote, run), _Final) or _Final()
    return final.is_whole and all((run.path / name).exists() for name in final.files)


def push(link: Session, run: Run, moved: list[str]) -> None:
    """Give the other machine a copy of a run that is not live, under the same number."""
    if not link.ask(Receive(run.id, run.record().created, run.latest().number), Room).is_wanted:
        return
    notice(f"Copying run {run.id} to {link.target.name}.")
    if workspace := Workspace.of(run, run.record().code):
        workspace.detach_excluded()  # a killed attempt leaves attached data and revealed secrets behind
    link.remote.note_copy(run)
    options = ["-rl", "--partial", "--delete", "--exclude=/mounts", f"--link-dest=../../runs/{run.id}"]
    link.connection.copy(run.path, f"{link.base}/incoming/{run.id}", [""], upward=True, options=options)
    link.ask(Adopt(run.id, str(run.path.parent), moved), Done)


def push_sweep(link: Session, sweep: Sweep, paths: Paths) -> None:
    files = {}
    for name, path in sweep_files(sweep).items():
        kind = record_kind(name)
        files[name] = (
            records.encode(paths.outward(records.require(path, kind))) if kind else path.read_bytes()
        )
    link.ask(SweepNews(sweep.number, files), Done)


def _final_path(remote: RemoteHome, run: Run) -> Path:
    return remote.path / f"pulled-{run.id}-{run.latest().number}.json"


def _is_same(path: Path, stamp: tuple[int, int]) -> bool:
    return not path.is_symlink() and file_stamp(path) == stamp


def _drop_unknown_attempts(run: Run, found: Listing) -> None:
    """One that has begun since the last look must come with its records, which only the mirror writes."""
    following = Attempt.folder_name(run.latest().number + 1) + "/"
    found.files = {name: stamp for name, stamp in found.files.items() if not name.startswith(following)}
    found.links = {name: target for name, target in found.links.items() if not name.startswith(following)}
    found.folders = [name for name in found.folders if not name.startswith(following)]


def _check_inside(name: str, found: Listing) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or (name in found.files and is_mirrored(name)):
        raise RunyardError(f"the other machine named {name!r}, which is not one of the run's files.")


def _make_folder(run: Run, name: str) -> None:
    """No link is followed, so nothing is written outside the run."""
    folder = run.path
    for part in PurePosixPath(name).parts:
        folder /= part
        if folder.is_symlink() or folder.is_file():
            folder.unlink()
        folder.mkdir(exist_ok=True)


def _make_room(run: Run, name: str) -> Path:
    _make_folder(run, os.path.dirname(name))
    if (path := run.path / name).is_dir() and not path.is_symlink():
        remove_tree(path)
    return path


def _remove_stale(run: Run, kept: set[str]) -> None:
    """What the job has since deleted, or an earlier attempt wrote, is not among its files."""
    for top in _THE_JOBS:
        for path in [] if (run.path / top).is_symlink() else list(walk_files(run.path / top)):
            if str(path.relative_to(run.path)) not in kept:
                path.unlink()

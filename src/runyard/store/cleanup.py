"""Finds what takes space and is no longer needed. Records, logs, metrics and outputs are never among it."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from runyard.base.cache_entries import SHELVES, entries_on, is_abandoned_draft
from runyard.base.files import file_stamp, remove_tree, walk_files, write_atomic
from runyard.store import checkpoints
from runyard.store.home import Home
from runyard.store.launchers import Launcher
from runyard.store.records import Code, DamagedRecord
from runyard.store.run import Run
from runyard.store.snapshots import Snapshots
from runyard.store.status import LIVE, Summary, summarize_all

_OF_A_RUN = re.compile(
    r"\..*|attempt-\d+|(?:run|labels|work)\.json|evaluations|output|start|fetched|tree|work|mounts|data"
    r"|tensorboard|wandb"
)


@dataclass(frozen=True)
class Waste:
    kind: str
    label: str
    paths: list[Path]

    def remove(self) -> None:
        for path in self.paths:
            remove_tree(path) if path.is_dir() else path.unlink(missing_ok=True)


def size_of(paths: list[Path]) -> int:
    """Bytes that removing them all would free: a file with another link elsewhere frees nothing."""
    links: dict[tuple[int, int], list[os.stat_result]] = {}
    for path in paths:
        for file in walk_files(path) if path.is_dir() and not path.is_symlink() else [path]:
            try:
                status = file.lstat()
            except FileNotFoundError:
                continue
            links.setdefault((status.st_dev, status.st_ino), []).append(status)
    return sum(found[0].st_size for found in links.values() if len(found) >= found[0].st_nlink)


def added_to(run: Run) -> list[Path]:
    """What someone has put beside the records of a run that has ended, such as a notebook or an export."""
    try:
        ended = file_stamp(run.latest().outcome_path)[1]
    except DamagedRecord:
        return []
    others = (path for path in sorted(run.path.iterdir()) if not _OF_A_RUN.fullmatch(path.name))
    return [path for path in others if not path.is_symlink() and path.stat().st_ctime_ns > ended > 0]


def old_checkpoints(summary: Summary, *, everything: bool) -> Waste:
    """All but the best and the last whole one, from which the run can still be resumed."""
    run = summary.run
    paths = checkpoints.folders(run)
    if paths and not everything:
        paths = checkpoints.surplus(run, 1)
        if paths and (whole := checkpoints.newest_whole(run)):
            paths = [path for path in paths if path != whole.path]
    return Waste("checkpoints", f"run {run.id}", paths)


def unused_snapshots(home: Home) -> Waste:
    """Nothing while a submission is under way, or a record unreadable: either may need any of them."""
    store, began = Snapshots(home.path), time.time_ns()
    nothing = Waste("snapshots", "of removed runs", [])
    if any(launcher.is_alive() for launcher in _launchers(home)):
        return nothing
    try:
        used = {code.stored for code in _codes(home) if code and code.stored}
        contents = {entry.sha256 for name in used for entry in store.read(name).files.values()}
    except (DamagedRecord, PermissionError):  # or a colleague's private run
        return nothing
    paths = [
        path for path in _named(store.path.glob("*.json"), r"[0-9a-f]{20}\.json") if path.stem not in used
    ]
    stored = _named([*store.path.glob("files/??/*"), *store.path.glob("files/user-*/*")], "[0-9a-f]{64}")
    paths += [path for path in stored if path.name not in contents]
    return Waste(nothing.kind, nothing.label, [path for path in paths if path.stat().st_mtime_ns < began])


def leftovers(home: Home) -> Waste:
    """What killed processes left behind."""
    alive = {launcher.path: launcher.is_alive() for launcher in _launchers(home)}
    drafts = [] if any(alive.values()) else list(filter(is_abandoned_draft, home.path.glob(".*.tmp")))
    return Waste("leftovers", "of killed processes", [path for path in alive if not alive[path]] + drafts)


def share_cache(cache: Path, home: Home) -> None:
    """Tell `gc` in other homes to look at this one's runs before it empties the cache."""
    path = os.fsencode(home.path)
    note = cache / "homes" / f"{hashlib.sha256(path).hexdigest()[:16]}.runyard-home"
    with contextlib.suppress(OSError):  # whoever needs to write there will report it
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(note, path)


def cached_data(cache: Path, home: Home, summaries: list[Summary]) -> Iterator[Waste]:
    """Downloads and prepared data, unless a live recipe or container of any home may be reading them."""
    for note in cache.glob("homes/*.runyard-home"):
        with contextlib.suppress(OSError):
            if (other := Path(os.fsdecode(note.read_bytes()))) != home.path:
                summaries = summaries + summarize_all(Home(other).runs())
    live = [item.record.job for item in summaries if item.state.status in LIVE]
    if not any(job.recipe or job.image for job in live):
        for name in SHELVES:
            yield Waste("caches", str(cache / name), list(entries_on(cache / name)))


def _named(paths: Iterable[Path], pattern: str) -> list[Path]:
    """A home may be a folder that holds the user's own files too."""
    return [path for path in paths if re.fullmatch(pattern, path.name) and not path.is_symlink()]


def _launchers(home: Home) -> list[Launcher]:
    paths = _named(home.path.glob("launchers/*.json"), r"[0-9a-f]{16}\.json")
    return [Launcher(home.path, path.stem) for path in paths]


def _codes(home: Home) -> Iterator[Code | None]:
    for run in home.runs():
        yield from (attempt.request().code for attempt in run.attempts() if attempt.number > 0)
    yield from (sweep.record().code for sweep in home.sweeps())

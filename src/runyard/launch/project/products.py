"""What a command left behind, so that it stands in for a need only while that is still there."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from runyard.base.files import file_stamp, walk_files
from runyard.launch.project.fingerprints import named_paths
from runyard.launch.project.workspace import shared_paths
from runyard.store.checkpoints import checkpoints
from runyard.store.home import Home
from runyard.store.records import DamagedRecord
from runyard.store.run import Run
from runyard.store.run_files import written_files

_OWN = "."  # stands for the files in the run's folder
_TICK_SECONDS = 0.02  # by which a file's time may lag the clock


def describe_products(run: Run, began: float) -> dict[str, tuple[int, str]]:
    """By place, the time of its newest file and a digest of the files' names, sizes and times."""
    try:
        record = run.record()
    except DamagedRecord:
        return {}
    if record.job.recipe is not None:
        return {}
    places = [_OWN]
    if record.identity and record.trial is None:  # a trial is seldom needed, and these places may be large
        named = [path for path in named_paths(record.job) if not Path(path).is_relative_to(run.path.parent)]
        written = [path for path in named if file_stamp(Path(path))[1] / 1e9 >= began - _TICK_SECONDS]
        places += shared_paths(record.job)
        places += [path for path in written if not Path(record.job.directory).is_relative_to(path)]
        places = [place for place in places if place.isprintable()]  # JSON takes no other bytes
    found = {}
    for place in places:
        stamps = _stamps(run, place)
        found[place] = max((stamp[1] for _, stamp in stamps), default=0), _digest(stamps)
    return found


def has_its_products(run: Run) -> bool:
    """Files that have been added since, as to a shared cache, do not count."""
    outcome = run.latest().outcome()
    return all(
        _digest(pair for pair in _stamps(run, place) if pair[1][1] <= newest) == digest
        for place, (newest, digest) in (outcome.products if outcome else {}).items()
    )


def needed_files(run: Run) -> dict[int, str]:
    """A digest for each run whose files a command gets. That run may be resumed, and then has others."""
    record = run.record()
    numbers = {number for found in record.needs.values() for number in found if record.job.recipe is None}
    return {
        needed.id: _digest(_stamps(needed, _OWN) + _checkpoints(needed))[:12]
        for needed in Home.of(run).existing(sorted(numbers))
    }


def _checkpoints(run: Run) -> list[tuple[str, tuple[int, int]]]:
    return [(found.path.parent.parent.name, (found.step, 0)) for found in checkpoints(run)[-1:]]


def _stamps(run: Run, place: str) -> list[tuple[str, tuple[int, int]]]:
    if place != _OWN:
        files = walk_files(Path(place)) if os.path.isdir(place) else filter(Path.is_file, [Path(place)])
        return [(str(file), file_stamp(file)) for file in files]
    try:
        own = written_files(run)
    except (DamagedRecord, OSError):
        return []
    return [(file.path, (0, 0) if file.location.is_symlink() else file_stamp(file.location)) for file in own]


def _digest(stamps: Iterable[tuple[str, tuple[int, int]]]) -> str:
    return hashlib.sha256(ascii(list(stamps)).encode()).hexdigest()[:20]

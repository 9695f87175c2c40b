"""Runs in place write among the code, and what one wrote is no change to the next one's code."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from runyard.base.files import file_stamp
from runyard.launch.project.scan import Scan
from runyard.store.home import Home
from runyard.store.records import DamagedRecord
from runyard.store.run import Attempt
from runyard.store.snapshots import Snapshots, is_log, is_settings, is_source
from runyard.store.status import LIVE, state_of


def without_outputs(
    scan: Scan, home: Home, root: Path, directory: Path, tracked: list[str], named: Sequence[str]
) -> Scan:
    """Any text file may hold settings. It is an output if it appeared while a run in place was under way."""
    versioned, start = set(tracked), f"{directory.relative_to(root).as_posix()}/"
    kept = {
        path
        for path in scan.files
        if is_source(path)
        or path in versioned
        or is_settings(path.removeprefix(start))
        or os.access(root / path, os.X_OK)
    }
    doubtful = [
        path
        for path in scan.files.keys() - kept
        if (path not in scan.kept_ignored or str(root / path) in named)
        and not is_log(path)
        and _is_text_file(root / path)
    ]
    if doubtful:
        recorded, spans = _earlier_runs(home, root)
        for path in doubtful:
            with contextlib.suppress(OSError):
                changed = (root / path).stat().st_ctime
                if path in recorded or not any(began <= changed <= ended for began, ended in spans):
                    kept.add(path)
    files = {path: size for path, size in scan.files.items() if path in kept}
    return Scan(files=files, folders=scan.folders, ignored=scan.ignored)


def _is_text_file(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b"\0" not in file.read(8192)
    return False


def _earlier_runs(home: Home, root: Path) -> tuple[set[str], list[tuple[float, float]]]:
    """The files that runs in place have recorded, and when their attempts began and ended."""
    names, spans = set(), []
    for run, record in home.records():
        if record.code is not None and record.code.snapshot is None and record.code.root == str(root):
            names.add(record.code.sources)
            with contextlib.suppress(DamagedRecord):
                spans += [(start.time, _end_of(one)) for one in run.attempts() if (start := one.start())]
    recorded: set[str] = set()
    for name in filter(None, names):
        with contextlib.suppress(DamagedRecord):
            recorded.update(Snapshots(home.path).read(name).files)
    return recorded, spans


def _end_of(attempt: Attempt) -> float:
    if (outcome := attempt.outcome()) is not None:
        return outcome.time
    is_live = attempt.is_newest() and state_of(attempt.run).status in LIVE
    return math.inf if is_live else file_stamp(attempt.heartbeat_path)[1] / 1e9

"""Keeps the page and reports inside the home. A job can write links, and so can whoever shares the home."""

import os
from collections.abc import Iterable
from pathlib import Path

from runyard.store.records import DamagedRecord
from runyard.store.run import Run
from runyard.store.status import Summary
from runyard.store.sweeps import SweepRecord
from runyard.store.tickets import slot_of


def check_contained(run: Run) -> None:
    """Raises if anything that is read of the run leads out of the home, or could block a reader."""
    home = run.path.parent
    check_path(run.path, home)
    for name in ("run.json", "labels.json"):
        check_path(run.path / name, home)
    for attempt in run.attempts():
        _check_folder(attempt.path, home, set())
        if attempt.number and (slot := slot_of(attempt)):  # a fork's attempt 0 never ran
            check_whole_path(slot.output_path, home)


def check_for_values(summaries: Iterable[Summary], at: str | None, sweep: SweepRecord | None) -> None:
    """Last values are in a run's summary, but any others are read from its metrics files."""
    if (at or (sweep.at if sweep else "last")) != "last":
        for summary in summaries:
            check_contained(summary.run)


def check_path(path: Path, home: Path) -> None:
    """For a path whose folder has been checked."""
    if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(home)):
        raise DamagedRecord(f"{path} is a link that leads out of the home, so it is not shown.")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise DamagedRecord(f"{path} is not a plain file.")


def check_whole_path(path: Path, home: Path) -> None:
    """Checks each folder on the way from the home too."""
    if not path.is_relative_to(home) or ".." in (parts := path.relative_to(home).parts):
        raise DamagedRecord(f"{path} leads out of the home, so it is not shown.")
    for depth in range(len(parts)):
        check_path(home.joinpath(*parts[: depth + 1]), home)


def _check_folder(folder: Path, home: Path, visited: set[str]) -> None:
    check_path(folder, home)
    if (place := os.path.realpath(folder)) in visited:
        return
    visited.add(place)
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name == "checkpoints" or entry.name.startswith("."):  # weights may well live elsewhere
                continue
            if entry.is_dir():
                _check_folder(Path(entry), home, visited)
            elif not entry.is_file(follow_symlinks=False):
                check_path(Path(entry), home)

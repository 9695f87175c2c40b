"""Announces runs that were lost together with their queue, as in a power cut, when someone next looks."""

import contextlib
import os
from pathlib import Path

from runyard.base.errors import RunyardError
from runyard.launch.notices.announce import announce_end, ending_of
from runyard.store.launchers import Launcher, unannounced_folder
from runyard.store.run import Run
from runyard.store.status import state_of


def expect_end(run: Run) -> None:
    """One trial stands for its sweep."""
    with contextlib.suppress(OSError):
        (folder := unannounced_folder(run.path.parent)).mkdir(exist_ok=True)
        (mark := folder / str(run.id)).touch()
        mark.write_text(_seal(mark))


def announce_lost(home: Path) -> None:
    for mark in unannounced_folder(home).glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError, RunyardError):
            if mark.stat().st_uid == os.getuid() and _is_settled(mark, Run(home / mark.name)):
                mark.unlink()


def _is_settled(mark: Path, run: Run) -> bool:
    if not run.path.is_dir():
        return True
    if Launcher(run.path.parent, run.latest().request().launcher).is_alive():
        return False
    if (ending := ending_of(run)) is None:
        return False
    if mark.read_text() == _seal(mark) and any(state_of(one).status == "lost" for one in ending.runs):
        announce_end(run)
    return True


def _seal(mark: Path) -> str:
    """It fits no copy, so that looking at a home from someone else never runs the commands in it."""
    return str(mark.stat().st_ino)

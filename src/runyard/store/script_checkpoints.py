"""The checkpoints that a Trainer or Lightning script wrote, from which a job with no `resume:` continues.

`python_hook/runyard_capture/checkpoints.py` notes them in `trainings.jsonl`, and reads `continues.json`.
"""

import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from runyard.base.files import file_stamp, write_atomic
from runyard.spec.job import Job
from runyard.store.run import Attempt, Run
from runyard.store.sources import Declaration, Sources, declare

_NOTES = "trainings.jsonl"
_OTHER_RANKS = re.compile(r"rng_state_\d+\.pth")  # which they may still be writing when rank 0 makes its note


class _Note(msgspec.Struct):
    """That a training began, saved, or finished."""

    training: str  # its program and arguments, then `#` and its number among theirs
    path: str = ""  # relative to the run's folder, if it is inside
    files: dict[str, tuple[int, int]] = {}  # sizes and modification times
    offset: int = 0  # what is added to its steps
    finished: bool = False


def has_saved(attempt: Attempt) -> bool:
    return any(note.path for note in _notes_in(attempt))


def can_continue(run: Run, job: Job) -> bool:
    """Whether another attempt would go on from this run's work, and not start over."""
    return job.continues or any(_is_whole(run, note) for note in reversed(_notes(run.attempts())))


def hand_over(attempt: Attempt) -> None:
    """Tell the attempt's hook each training's newest whole checkpoint."""
    earlier = [other for other in attempt.run.attempts() if other.number < attempt.number]
    notes, chosen = _notes(earlier), {}
    for note in reversed(notes):
        if note.training not in chosen and _is_whole(attempt.run, note):
            chosen[note.training] = {"path": str(attempt.run.path / note.path), "offset": note.offset}
    commands = list(dict.fromkeys(note.training.rpartition("#")[0] for note in notes))
    is_revised = earlier[-1].request().job.config != attempt.request().job.config
    content = {
        "checkpoints": chosen,
        "newest": next((note.training for note in reversed(notes) if note.training in chosen), None),
        "commands": commands,
        # After a finished training, other arguments may be those of the next program in a loop.
        "may_differ": len(commands) == 1 and (is_revised or not notes[-1].finished),
    }
    write_atomic(attempt.path / "continues.json", msgspec.json.encode(content))
    declare(attempt, [Declaration(continues=True)])


def _notes(attempts: list[Attempt]) -> list[_Note]:
    """Those since the run last started clean."""
    notes: list[_Note] = []
    for attempt in attempts:
        if (attempt.path / "config.json").exists() and not Sources(attempt).continues:
            notes = []
        notes += _notes_in(attempt)
    return notes


def _notes_in(attempt: Attempt) -> Iterator[_Note]:
    try:
        lines = (attempt.path / _NOTES).read_bytes().splitlines()
    except FileNotFoundError:
        return
    for line in lines:
        try:
            yield msgspec.json.decode(line, type=_Note)
        except (msgspec.DecodeError, UnicodeDecodeError):  # cut short by a full disk
            continue


def _is_whole(run: Run, note: _Note) -> bool:
    """Outside the run's folder, another run may have saved a file of the same size in its place."""

    def is_as_noted(file: Path, noted: tuple[int, int]) -> bool:
        if _OTHER_RANKS.fullmatch(file.name):
            return zipfile.is_zipfile(file)
        stamp = file_stamp(file)
        return stamp == noted if os.path.isabs(note.path) else file.exists() and stamp[0] == noted[0]

    folder = run.path / note.path
    return bool(note.files) and all(is_as_noted(folder / name, noted) for name, noted in note.files.items())

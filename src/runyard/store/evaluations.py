"""The results of `runyard eval`: one file each, in a run's `evaluations` folder."""

import os
import time
from typing import Any, NamedTuple

from msgspec.structs import replace

from runyard.base.console import notice
from runyard.spec.values import as_text, flatten
from runyard.store import records
from runyard.store.records import Record, Values
from runyard.store.run import Run

_FOLDER = "evaluations"
_SPEED_KEYS = ("train.batch_size", "train.micro_batch_size", "train.device", "train.compile")


class Evaluation(Record, kw_only=True):
    step: int  # of the checkpoint
    split: str
    data: str = ""  # the split's fingerprint
    changes: dict[str, Any] = {}  # the settings that were not the run's own and can change a result
    adds_split: bool = False  # the run itself had no data for the split
    metrics: Values


class Evaluated(NamedTuple):
    value: int | float | None
    evaluation: Evaluation


def store_evaluations(run: Run, found: list[Evaluation], typed: dict[str, Any]) -> None:
    """`typed` are the settings that the user gave for them."""
    record = run.record()
    config = flatten(record.job.config)
    try:
        (run.path / _FOLDER).mkdir(exist_ok=True)
        for evaluation in found:
            key = f"data.{evaluation.split}"
            idle = {*_SPEED_KEYS, "data.valid", "data.test"}
            if record.data.get(key) != evaluation.data:
                idle.discard(key)
            changes = {
                name: value for name, value in typed.items() if name not in idle and value != config.get(name)
            }
            is_new = evaluation.split == "test" and not config.get(key)
            path = run.path / _FOLDER / f"{time.time_ns()}-{os.getpid()}.json"
            records.write(path, replace(evaluation, changes=changes, adds_split=is_new))
        os.utime(run.path)  # the page reads an ended run again only if its folder has changed
    except OSError as error:  # such as in a colleague's home
        notice(f"warning: the results are not stored with run {run.id}: {error.strerror}.")


def evaluations(run: Run) -> list[Evaluation]:
    """Oldest first."""
    folder = f"{run.folder}/{_FOLDER}"
    if not os.access(folder, os.R_OK):
        return []
    paths = sorted(entry.path for entry in os.scandir(folder) if _is_record(entry))
    return [found for path in paths if (found := records.read_if_whole(path, Evaluation))]


def _is_record(entry: os.DirEntry[str]) -> bool:
    return not entry.name.startswith(".") and entry.is_file(follow_symlinks=False)


def evaluated(run: Run, step: int | None = None) -> dict[str, Evaluated]:
    """Each metric's newest evaluation at a step, by default its highest.

    Other data or settings give `NAME@CHANGES`, except for the first data of a split that had none.
    """
    found: dict[str, Evaluated] = {}
    added: dict[str, dict[str, Any]] = {}
    for evaluation in evaluations(run):
        changes = evaluation.changes
        if evaluation.adds_split and added.setdefault(evaluation.split, changes) == changes:
            changes = {}
        if step not in (None, evaluation.step):
            continue
        words = [
            as_text(value) if key == f"data.{evaluation.split}" else f"{key}={as_text(value)}"
            for key, value in changes.items()
        ]
        for metric, value in evaluation.metrics.items():
            name = f"{metric}@{','.join(words)}" if words else metric
            if name not in found or found[name].evaluation.step <= evaluation.step:
                found[name] = Evaluated(value, evaluation)
    return found


def with_evaluations(run: Run, logged: Values, step: int | None = None) -> Values:
    """An evaluation never replaces a value that the run itself reported."""
    found = evaluated(run, step)
    added = {name: one.value for name, one in found.items() if name not in logged}
    return logged | added if added else logged

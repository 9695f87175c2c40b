"""Notes each checkpoint that a training finishes, and finds the one that it should continue from.

`store/script_checkpoints.py` reads the notes, and chooses among them when the next attempt starts.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .calls import safely
from .inbox import FOLDER, rank, send
from .reports import ATTEMPT, Trainings, append, declare
from .tracks import OWN_TRACK

_NOTES = "trainings.jsonl"
_VARIABLE = "RUNYARD_TRAINING"  # the current one, which processes that the library spawns must know too
_RUN = os.path.dirname(ATTEMPT)
_DIFFERS_BY_RANK = ("hydra.", "--local_rank", "--local-rank")


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _earlier() -> dict[str, Any]:
    try:
        with open(os.path.join(ATTEMPT, "continues.json"), encoding="utf-8") as file:
            return dict(json.load(file))
    except FileNotFoundError:
        return {"commands": [], "checkpoints": {}}


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _command() -> str:
    """Tells apart the programs of one job, as a shell's loop over seeds starts them."""
    words = [word.replace(ATTEMPT, "") for word in sys.argv[1:] if not word.startswith(_DIFFERS_BY_RANK)]
    script = os.path.basename(sys.argv[0])
    own = f"{script}:{hashlib.sha256(ascii(words).encode()).hexdigest()[:12]}"
    earlier = _earlier()
    is_first = not any(name.startswith(f"training-{rank()}-") for name in os.listdir(FOLDER))
    # The arguments of a job's only program may hold the time, or a greater length.
    if is_first and earlier.get("may_differ") and earlier["commands"][0].startswith(f"{script}:"):
        return str(earlier["commands"][0])
    return own


def _start_training() -> str | None:
    """Returns the path of the checkpoint to continue from."""
    count = 0
    command = _command()
    claim = os.path.join(FOLDER, f"training-{rank()}-{command}-")
    while os.path.exists(f"{claim}{count}"):
        count += 1
    os.mkdir(f"{claim}{count}")
    os.environ[_VARIABLE] = f"{command}#{count}"
    _note()
    found = continued()
    if found is None:
        return None
    if rank() == 0:
        send({"notice": f"the training continues from {found['path']}"})
    return str(found["path"])


def continued() -> dict[str, Any] | None:
    found: dict[str, Any] | None = _earlier()["checkpoints"].get(os.environ.get(_VARIABLE))
    return found


def begin(trainings: Trainings, first: int) -> None:
    """Call when the library has loaded any checkpoint, with the first step that it will now report."""
    trainings.begin(first)
    found = continued()
    if found is not None:
        trainings.offset = found["offset"]
        if _earlier()["newest"] == os.environ[_VARIABLE]:
            declare(after_step=trainings.step(first) - 1)


def note_checkpoint(path: Any, trainings: Trainings) -> None:
    """Call once it is whole."""
    path = os.path.abspath(path)
    if _VARIABLE not in os.environ or rank() != 0 or not os.path.exists(path):
        return
    inside = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    files = {os.path.relpath(file, path): os.stat(file) for file in inside or [path]}
    within = os.path.relpath(os.path.realpath(path), os.path.realpath(_RUN))
    _note(
        path=path if within.startswith(os.pardir) else within,
        files={name: [status.st_size, status.st_mtime_ns] for name, status in files.items()},
        offset=trainings.offset + OWN_TRACK.offset,  # the second is after an earlier program's steps
    )


def _note(**facts: Any) -> None:
    if rank() == 0 and _VARIABLE in os.environ:
        append(_NOTES, {"training": os.environ[_VARIABLE], **facts})


def continue_in(owner: Any, name: str, options_for: Callable[[str], dict[str, Any]]) -> None:
    """Makes that method, which trains, take the options that continue from the run's own checkpoint."""
    train = getattr(owner, name)
    signature = inspect.signature(train)

    def prepare(arguments: Any, options: Any) -> Any:
        path = _start_training()
        if path is None:
            return None
        call = signature.bind(*arguments, **options)
        call.arguments.update(
            {key: value for key, value in options_for(path).items() if key in signature.parameters}
        )
        return call.args, call.kwargs

    @functools.wraps(train)
    def train_on(*arguments: Any, **options: Any) -> Any:
        arguments, options = safely(f"{owner.__name__}.{name}", prepare, arguments, options) or (
            arguments,
            options,
        )
        try:
            result = train(*arguments, **options)
            safely(f"{owner.__name__}.{name}", _note, finished=True)
            return result
        finally:
            os.environ.pop(_VARIABLE, None)

    setattr(owner, name, train_on)

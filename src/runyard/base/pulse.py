"""A rank's sign of life for the watchdog: its step and phase, in memory shared with its supervisor."""

import functools
import itertools
import mmap
import os
import struct
from pathlib import Path
from typing import Literal, NamedTuple, get_args

WATCH_VARIABLE = "RUNYARD_WATCH"  # the supervisor's folder on this node, never on a shared file system

Phase = Literal["start", "compile", "step", "evaluate", "save"]
_PHASES: tuple[Phase, ...] = get_args(Phase)
_BEAT = struct.Struct("qq")  # a count, and the phase
_STEP = struct.Struct("q")
_counter = itertools.count(1)


class Pulse(NamedTuple):
    beats: int
    phase: Phase
    step: int | None


def pulse(phase: Phase, step: int | None = None) -> None:
    """Say that this rank advances. Without `step`, the last one stands. Outside a run, nothing happens."""
    if (memory := _own_memory()) is not None:
        _BEAT.pack_into(memory, 0, next(_counter), _PHASES.index(phase))
        if step is not None and 0 <= step < 1 << 63:
            _STEP.pack_into(memory, _BEAT.size, step)


class PulseReader:
    def __init__(self, folder: Path, rank: int) -> None:
        path = _path(folder, rank)
        path.write_bytes(_BEAT.pack(0, 0) + _STEP.pack(-1))
        self._memory = _mapped(path)

    def read(self) -> Pulse:
        beats, phase = _BEAT.unpack_from(self._memory)
        (step,) = _STEP.unpack_from(self._memory, _BEAT.size)
        return Pulse(beats, _PHASES[phase], None if step < 0 else step)


@functools.cache
def _own_memory() -> mmap.mmap | None:
    try:
        return _mapped(_path(Path(os.environ[WATCH_VARIABLE]), os.environ.get("RANK", "0")))
    except (KeyError, OSError):
        return None


def _path(folder: Path, rank: int | str) -> Path:
    return folder / f"pulse-{rank}"


def _mapped(path: Path) -> mmap.mmap:
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)

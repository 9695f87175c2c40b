"""Writes what libraries report, in the forms that `store/metrics.py` and `store/sources.py` read."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .calls import enclosing, safely
from .inbox import rank
from .samples import report_sample
from .tracks import CAPTURED, OWN_TRACK, Track

ATTEMPT = os.environ["RUNYARD_ATTEMPT"]
STEP_NAMES = ("step", "global_step", "trainer/global_step", "train/global_step", "iter", "iteration")
_LARGEST = 2**62

_files: dict[str, int] = {}
_owners: dict[str, str] = {}  # the source that gave each name first
_declared: set[str] = set()
_goals: dict[str, str] = {}


class Report(NamedTuple):
    step: int
    numbers: dict[str, float]
    track: Track


def append(file: str, line: dict[str, Any]) -> None:
    """In one unbuffered write, so that neither a kill nor a fork loses or repeats a line."""
    if file not in _files:
        _files[file] = os.open(os.path.join(ATTEMPT, file), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.write(_files[file], json.dumps(line).encode() + b"\n")


def declare(**fact: Any) -> None:
    if rank() == 0:
        append("sources.jsonl", fact)


def declare_goal(name: Any, mode: Any) -> None:
    goal = {"min": "minimize", "max": "maximize"}.get(str(mode)[:3])
    if isinstance(name, str) and goal and _goals.get(name) != goal:
        _goals[name] = goal
        declare(name=name, goal=goal)


def is_known(name: str) -> bool:
    return name in _owners


def number(value: Any) -> float | None:
    if type(value) is float:
        return value
    if hasattr(value, "shape") and hasattr(value, "item") and set(value.shape) <= {1}:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return int(value) if isinstance(value, int) and abs(value) < _LARGEST else float(value)


def as_step(value: Any) -> int | None:
    found = number(value)
    return int(found) if found is not None and 0 <= found < _LARGEST and found == int(found) else None


def flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def report(source: str, values: Mapping[Any, Any], step: int, track: Track = OWN_TRACK) -> Report | None:
    """Within another library's report, only what is new is recorded, and at that report's step."""
    if rank() != 0:
        return None
    outer = enclosing()
    step, track = (outer.step, outer.track) if outer else (step, track)
    numbers, samples = {}, {}
    for name, value in flat(values):
        found = number(value)
        if found is None:
            samples[name] = value
        elif name not in ("step", "_time") and not (outer and _is_copy(name, found, outer)):
            numbers[name] = found
    own = [name for name in numbers if _owners.setdefault(name, source) == source]
    rows: dict[int, dict[str, float | None]] = {}
    for name, (stored, at) in track.place(own, step).items():
        if stored not in _declared:
            _declared.add(stored)
            declare(name=stored, source=source)
        rows.setdefault(at, {})[stored] = numbers[name] if math.isfinite(numbers[name]) else None
    for at, row in rows.items():
        append(CAPTURED, {"step": at, **row, "_time": round(time.time(), 3)})
    for name, value in samples.items():  # a bad picture must not cost the numbers
        safely(source, report_sample, track.labelled(name), value, max(rows, default=step + track.offset))
    return Report(step, {**outer.numbers, **numbers} if outer else numbers, track)


def _is_copy(name: str, value: float, outer: Report) -> bool:
    """Libraries rename what they pass on, as `eval_loss` to `eval/loss`, and may round it to 32 bits."""
    leaf = name.rpartition("/")[2]
    if name in STEP_NAMES or (leaf == "epoch" and name != leaf):
        return True
    return any(
        (known.endswith(leaf) or leaf.endswith(known))
        and (math.isclose(value, other, rel_tol=1e-6, abs_tol=1e-37) or not math.isfinite(other))
        for known, other in outer.numbers.items()
    )


def first_step() -> int:
    """Where a count begins: at 0, as in the libraries, or after the attempt that this one continues."""
    first = int(os.environ.get("RUNYARD_FIRST_STEP", "1"))
    return first if first > 1 else 0


class Steps:
    """For calls whose step is optional. One without a step joins the last, unless a name repeats."""

    def __init__(self) -> None:
        self.last = first_step()
        self._names: set[str] = set()

    def of(self, given: Any, values: Mapping[str, Any]) -> int:
        step = as_step(given)
        if step is None:
            step = self.last + (not self._names.isdisjoint(values))
        if step != self.last:
            self.last, self._names = step, set()
        self._names.update(values)
        return step


class Trainings:
    """Makes the steps of a second training in one process run on from those of the first."""

    def __init__(self) -> None:
        self.offset = 0
        self.is_under_way = False
        self._end = -1

    def begin(self, first: int) -> None:
        self.offset, self.is_under_way = max(0, self._end + 1 - first), True

    def end(self, last: int) -> None:
        self._end, self.is_under_way = last + self.offset, False

    def step(self, own: int) -> int:
        """An evaluation afterwards belongs at the end, even if a new trainer makes it."""
        return own + self.offset if self.is_under_way else max(own + self.offset, self._end)

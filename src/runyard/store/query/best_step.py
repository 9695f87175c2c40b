"""Finds the step at which a metric was best in one pass over a run's files, and reads that step's values."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from runyard.spec.goals import Goal
from runyard.store.metrics import FILES, TIME, is_value, parse_row, step_limits
from runyard.store.records import Values
from runyard.store.run import Run
from runyard.store.sources import Sources

_CHUNK = 1 << 16  # small, since the one that holds the best step is read again
_ABSENT = math.inf  # JSON cannot hold it

Floats = NDArray[np.float64]


class _Chunk(NamedTuple):
    path: Path
    sources: Sources
    offset: int
    size: int
    first_step: float
    last_step: float
    steps: Floats  # of the rows that have the metric
    values: Floats


def values_at_best(run: Run, metric: str, goal: Goal, until: float = math.inf) -> Values:
    """All that was reported at the earliest best step up to `until`. Empty if the metric was never finite."""
    attempts = run.attempts()
    chunks: dict[int, list[_Chunk]] = {}
    for attempt in attempts:
        sources, folder = Sources(attempt), attempt.path
        chunks[attempt.number] = [one for name in FILES for one in _chunks(folder / name, sources, metric)]
    limits = step_limits(
        attempts, lambda attempt: min((one.first_step for one in chunks[attempt.number]), default=math.inf)
    )
    counted = [
        (chunk, min(limit, until))
        for attempt, limit in zip(attempts, limits, strict=True)
        for chunk in chunks[attempt.number]
    ]
    step = _best_step(counted, goal)
    if step is None:
        return {}
    found: Values = {}
    for chunk, limit in counted:
        if chunk.first_step <= step <= min(chunk.last_step, limit):
            found |= _values_at(chunk, step)
    return found


def _best_step(counted: list[tuple[_Chunk, float]], goal: Goal) -> int | None:
    if not counted:
        return None
    steps = np.concatenate([chunk.steps for chunk, _ in counted])
    values = np.concatenate([chunk.values for chunk, _ in counted])
    kept = steps <= np.repeat([limit for _, limit in counted], [len(chunk.steps) for chunk, _ in counted])
    steps, values = steps[kept], values[kept]
    if (np.diff(steps) <= 0).any():  # of several reports at one step, the last counts
        steps, from_end = np.unique(steps[::-1], return_index=True)
        values = values[::-1][from_end]
    if np.isnan(values).all():
        return None
    return int(steps[np.nanargmax(values) if goal == "maximize" else np.nanargmin(values)])


def _values_at(chunk: _Chunk, step: int) -> Values:
    with chunk.path.open("rb") as file:
        file.seek(chunk.offset)
        lines = file.read(chunk.size).split(b"\n")
    digits = b"%d" % step
    found: Values = {}
    for row in map(parse_row, [line for line in lines if line.find(digits) >= 0]):
        if row is not None and row["step"] == step:
            found |= {name: value for name, value in row.items() if name != TIME and is_value(value)}
    counts = functools.partial(chunk.sources.counts, chunk.path.name)
    return {name: value for name, value in found.items() if name == "step" or counts(name)}


def _chunks(path: Path, sources: Sources, metric: str) -> Iterator[_Chunk]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        offset = 0
        while content := file.read(_CHUNK) + file.readline():
            size = content.rfind(b"\n") + 1  # a half-written line waits for its end
            steps, values = _decode(content[:size], metric)
            if len(steps):
                present = (values != _ABSENT) & sources.counts(path.name, metric)
                yield _Chunk(
                    path, sources, offset, size, steps.min(), steps.max(), steps[present], values[present]
                )
            if size < len(content):
                return
            offset += size


def _decode(content: bytes, metric: str) -> tuple[Floats, Floats]:
    """Each row's step, and its value of the metric, which is NaN where it was not finite."""
    try:
        rows = _decoder(metric).decode_lines(content)
        steps, values = [row.step for row in rows], [row.value for row in rows]
        return np.fromiter(steps, float, len(rows)), np.fromiter(values, float, len(rows))
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError):
        # A damaged line, or a name with a quote or a backslash, which a struct cannot have.
        whole = filter(None, map(parse_row, content.split(b"\n")))
        pairs = [(row["step"], row.get(metric, _ABSENT)) for row in whole]
        table = np.array([pair for pair in pairs if all(map(is_value, pair))], float).reshape(-1, 2)
        return table[:, 0], table[:, 1]


@functools.lru_cache(maxsize=64)
def _decoder(metric: str) -> "msgspec.json.Decoder[Any]":
    """It skips every other name, which is several times faster than building dicts."""
    fields: list[Any] = [("step", int), ("value", float | None, _ABSENT)]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename={"value": metric}, gc=False))

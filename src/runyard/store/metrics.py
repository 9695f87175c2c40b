"""Metrics as JSON lines: one appending writer a file, and one reader that joins a run's attempts."""

import functools
import math
import numbers
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from runyard.spec.values import flatten
from runyard.store.records import Values
from runyard.store.run import Attempt, Run, counted_steps
from runyard.store.sources import FILES as FILES
from runyard.store.sources import LOGGED as LOGGED
from runyard.store.sources import SCRAPED as SCRAPED
from runyard.store.sources import Declaration, Sources, declare

Row = dict[str, Any]

TIME = "_time"  # when a row was written, in Unix seconds; older runs' rows lack it


class MetricsWriter:
    def __init__(self, attempt: Attempt, name: str = LOGGED, source: str = "") -> None:
        """With a `source`, each name is declared as that source's, so that worse sources give way."""
        self._attempt, self._source = attempt, source
        self._declared = {"step"}
        self._path = attempt.path / name
        self._file = self._path.open("ab")

    def write(self, step: int, values: Mapping[str, float | None]) -> None:
        self.write_rows([{"step": step, **values}])

    def write_rows(self, rows: list[Row]) -> None:
        now = round(time.time(), 3)
        if self._source and (new := {name for row in rows for name in row} - self._declared):
            source, file = self._source, self._path.name
            declare(self._attempt, (Declaration(name=name, source=source, file=file) for name in sorted(new)))
            self._declared |= new
        try:
            self._file.write(msgspec.json.Encoder().encode_lines([{**row, TIME: now} for row in rows]))
            self._file.flush()
        except OSError as error:
            error.filename = str(self._path)
            raise

    def sync(self) -> None:
        """Call before publishing a checkpoint, so that a power cut leaves no gap below its step."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class RowReader:
    """Reads what was added to a file since the last call. A half-written line waits for its end."""

    def __init__(self, path: Path, *, timed: bool = False) -> None:
        self._path = path
        self._timed = timed  # times differ between equal runs, so they are no metric
        self._offset = 0

    def read(self) -> Iterator[Row]:
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                if (row := parse_row(line)) is not None:
                    if not self._timed:
                        row.pop(TIME, None)
                    yield row


def parse_row(line: bytes) -> Row | None:
    try:
        row = msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def is_value(value: Any) -> bool:
    """A damaged line can be JSON and yet hold something else."""
    return value is None or type(value) is float or (type(value) is int and abs(value) < 1e308)


class AttemptReader:
    """Reads the rows that an attempt's sources have added, without what a better source gives."""

    def __init__(self, attempt: Attempt, *, timed: bool = False) -> None:
        self._sources = Sources(attempt)
        self._readers = {name: RowReader(attempt.path / name, timed=timed) for name in FILES}

    def read(self) -> Iterator[Row]:
        self._sources.refresh()
        for name, reader in self._readers.items():
            yield from _joined(reader.read(), self._sources, name)


def _joined(rows: Iterator[Row], sources: Sources, file: str) -> Iterator[Row]:
    if not sources.may_hide(file):
        yield from rows
        return
    counts = functools.cache(lambda name: name in ("step", TIME) or sources.counts(file, name))
    for row in rows:
        kept = {name: value for name, value in row.items() if counts(name)}
        if len(kept) == len(row) or kept.keys() - {"step", TIME}:
            yield kept


def attempt_rows(attempt: Attempt, *, timed: bool = False) -> Iterator[Row]:
    return AttemptReader(attempt, timed=timed).read()


def sources_of(attempts: Iterable[Attempt]) -> dict[str, str]:
    """Where each metric came from, in the last of these attempts that has it."""
    found = {}
    for attempt in attempts:
        sources = Sources(attempt)
        usual = {SCRAPED: "printed", LOGGED: "recipe" if attempt.request().job.recipe else "runyard.log"}
        for file in FILES:
            rows = _joined(RowReader(attempt.path / file).read(), sources, file)
            for name in dict.fromkeys(name for row in rows for name in row if name != "step"):
                found[name] = sources.source_of(file, name) or usual.get(file, "")
    return found


def counted_rows(run: Run, *, timed: bool = False) -> Iterator[Row]:
    """Every row that still counts, streamed, oldest attempt first."""
    attempts = run.attempts()
    for attempt, limit in zip(attempts, step_limits(attempts, _first_step), strict=True):
        yield from (row for row in attempt_rows(attempt, timed=timed) if row["step"] <= limit)


def history(run: Run) -> list[Row]:
    return by_step(counted_rows(run))


def by_step(rows: Iterable[Row]) -> list[Row]:
    """One row a step, in order."""
    steps: dict[int, Row] = {}
    for row in rows:
        steps.setdefault(row["step"], {}).update(row)
    return [steps[step] for step in sorted(steps)]


def last_values(run: Run) -> Values:
    """What was last reported of each metric, and the highest step."""
    return LastValues()(run)


class LastValues:
    """Gives one run's last values again and again, and reads only the rows that are new each time."""

    def __init__(self) -> None:
        self._tails: dict[int, list[_Tail]] = {}  # by attempt
        self._sources: dict[int, Sources] = {}

    def __call__(self, run: Run) -> Values:
        attempts = run.attempts()
        limits = step_limits(attempts, self._first_step)
        latest: Values = {}
        for attempt, limit in zip(attempts, limits, strict=True):
            for tail in self._read(attempt, limit):
                if tail.values:
                    latest |= {**tail.values, "step": max(tail.highest, latest.get("step") or 0)}
        return {name: value for name, value in latest.items() if is_value(value)}

    def _first_step(self, attempt: Attempt) -> float:
        known = self._tails.get(attempt.number)
        return min(tail.lowest for tail in self._read(attempt, known[0].limit if known else math.inf))

    def _read(self, attempt: Attempt, limit: float) -> list["_Tail"]:
        tails = self._tails.get(attempt.number)
        sources = self._sources[attempt.number] = self._sources.get(attempt.number) or Sources(attempt)
        known = sources.bytes_read
        sources.refresh()
        if tails is None or tails[0].limit != limit or sources.bytes_read != known:
            tails = [_Tail(attempt.path / name, sources, limit) for name in FILES]
            self._tails[attempt.number] = tails
        for tail in tails:
            tail.advance()
        return tails


class _Tail:
    """The last values in one file, of the rows up to a step."""

    def __init__(self, path: Path, sources: Sources, limit: float) -> None:
        self._reader, self._sources, self._file = RowReader(path), sources, path.name
        self.limit, self.lowest, self.highest = limit, math.inf, 0
        self.values: Values = {}

    def advance(self) -> None:
        for row in _joined(self._reader.read(), self._sources, self._file):
            step = row["step"]
            self.lowest = min(self.lowest, step)
            if step <= self.limit:
                self.values.update(row)
                self.highest = max(self.highest, step)


def step_limits(attempts: list[Attempt], first_step: Callable[[Attempt], float] | None = None) -> list[float]:
    """For each attempt, the last step whose rows count. `first_step` is infinite for one without rows."""
    if len(attempts) < 2 or attempts[-1].request().job.recipe is not None:
        return counted_steps(attempts)
    limits = [math.inf]
    for attempt in reversed(attempts[1:]):
        sources = Sources(attempt)
        if sources.after_step is not None:
            kept: float = sources.after_step
        elif attempt.request().job.resume is None and _has_run(attempt) and not sources.continues:
            kept = -math.inf  # it started over
        else:  # most commands do not say where they continued, but their first step does
            kept = (first_step or _first_step)(attempt) - 1
        limits.append(min(limits[-1], kept))
    return limits[::-1]


def _has_run(attempt: Attempt) -> bool:
    return (attempt.path / "config.json").exists()


def _first_step(attempt: Attempt) -> float:
    return min((row["step"] for row in attempt_rows(attempt)), default=math.inf)


FIRST_STEP_VARIABLE = "RUNYARD_FIRST_STEP"

_STEP_NAMES = ("step", "global_step", "_step", "iter", "iteration")
_LARGEST_STEP = 2**62


def numbers_in(tree: Mapping[str, Any]) -> dict[str, float]:
    """The numbers of a nested mapping, by dotted name."""
    found = {name: value for name, value in flatten(tree).items() if isinstance(value, numbers.Real)}
    return {name: _storable(value) for name, value in found.items() if not isinstance(value, bool)}


class StepCounter:
    def __init__(self, first: int = 1) -> None:
        self._step = first
        self._names: set[str] = set()  # reported at this step
        self._has_steps = False
        self._offset = 0
        self._epoch: float | None = None

    def row(self, values: Mapping[str, float]) -> dict[str, float]:
        """`values` with a `step`: its own, else its epoch, else the current one until a name repeats."""
        lowered = {name.lower(): name for name in values}
        own = next(
            (lowered[name] for name in _STEP_NAMES if _is_step(values.get(lowered.get(name, "")))), None
        )
        epoch = values.get(lowered.get("epoch", ""))
        row = {name: value for name, value in values.items() if name not in (own, "step")}
        if own is not None:
            given = int(values[own])
            is_new_epoch = epoch is not None and self._epoch is not None and epoch > self._epoch
            if (
                is_new_epoch and given + self._offset <= self._step
            ):  # the script counts steps within each epoch
                self._offset = self._step + 1 - given
            step, self._has_steps = given + self._offset, True
            self._epoch = self._epoch if epoch is None else epoch
        elif (
            isinstance(epoch, int)
            and _is_step(epoch)
            and not self._has_steps
            and (epoch > self._step or not self._names)
        ):
            step = epoch
        else:
            step = self._step + bool(self._names.intersection(row.keys() - {lowered.get("epoch")}))
        if step != self._step:
            self._step, self._names = step, set()
        self._names.update(row)
        return {"step": step, **row}


def _is_step(value: float | None) -> bool:
    return value is not None and 0 <= value < _LARGEST_STEP and value == int(value)


def _storable(value: Any) -> float:
    if isinstance(value, numbers.Integral) and abs(int(value)) < _LARGEST_STEP:
        return int(value)
    return float(str(value)) if isinstance(value, int) else float(value)

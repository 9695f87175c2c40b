"""Metrics as JSON lines: one appending writer a file, and one reader that joins a run's attempts."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from runyard.store.records import Values
from runyard.store.run import Attempt, Run, counted_steps

Row = dict[str, Any]

LOGGED = "metrics.jsonl"  # by the trainer, or by runyard.log()
SCRAPED = "metrics-scraped.jsonl"  # by the supervisor, from what a command prints and writes


class MetricsWriter:
    def __init__(self, attempt: Attempt, name: str = LOGGED) -> None:
        self._path = attempt.path / name
        self._file = self._path.open("ab")

    def write(self, step: int, values: Mapping[str, float | None]) -> None:
        self.write_rows([{"step": step, **values}])

    def write_rows(self, rows: list[Row]) -> None:
        try:
            self._file.write(msgspec.json.Encoder().encode_lines(rows))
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

    def __init__(self, path: Path) -> None:
        self._path = path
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
                try:
                    row = msgspec.json.decode(line)
                except msgspec.DecodeError:
                    continue
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row


def attempt_rows(attempt: Attempt) -> Iterator[Row]:
    """What was logged comes last, so that it wins over a rounded copy that the job printed."""
    for name in (SCRAPED, LOGGED):
        yield from RowReader(attempt.path / name).read()


def counted_rows(run: Run) -> Iterator[Row]:
    """Every row that still counts, streamed, oldest attempt first."""
    attempts = run.attempts()
    for attempt, limit in zip(attempts, _limits(attempts), strict=True):
        yield from (row for row in attempt_rows(attempt) if row["step"] <= limit)


def history(run: Run) -> list[Row]:
    """One row a step, in order."""
    steps: dict[int, Row] = {}
    for row in counted_rows(run):
        steps.setdefault(row["step"], {}).update(row)
    return [steps[step] for step in sorted(steps)]


def last_values(run: Run) -> Values:
    """What was last reported of each metric, and the highest step."""
    latest: Values = {}
    for row in counted_rows(run):
        latest |= {**row, "step": max(row["step"], latest.get("step") or 0)}
    return latest


def _limits(attempts: list[Attempt]) -> list[float]:
    if len(attempts) < 2 or attempts[-1].request().job.recipe is not None:
        return counted_steps(attempts)
    # A command does not say where it continued: its first step does, and without `resume:` it started over.
    limits, limit = [], math.inf
    for attempt in reversed(attempts):
        limits.append(limit)
        if attempt.request().job.resume is None and attempt.log_path.exists():
            limit = -math.inf
        else:
            limit = min(limit, min((row["step"] for row in attempt_rows(attempt)), default=math.inf) - 1)
    return limits[::-1]

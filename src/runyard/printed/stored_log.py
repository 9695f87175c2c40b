"""Patterns for a run that has ended: suggesting one from its log, and applying some to it."""

import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from runyard.base.errors import UserError
from runyard.base.files import replacing
from runyard.printed.lines import Lines
from runyard.printed.metrics_file import NAME, UnreadableMetrics, read_metrics_file
from runyard.printed.patterns import PatternReader, suggest_pattern
from runyard.store.metrics import Row, StepCounter, last_values
from runyard.store.run import Attempt, Run
from runyard.store.sources import SCRAPED, Declaration, declare

_CHUNK = 1 << 16
_TAIL = 1 << 18


def advice_on_no_metrics(run: Run) -> str:
    advice, path = f"Run {run.id} has no metrics.", run.latest().log_path
    try:
        start = max(0, path.stat().st_size - _TAIL)
        found = suggest_pattern(line for lines in _lines_of(path, start) for line in lines)
    except OSError:
        return advice
    if found is None:
        return advice
    pattern, line = found
    return (
        f"{advice} To read lines such as\n  {line}\n"
        f"put this in its job file, with names of your choice:\n  metrics: ['{pattern}']\n"
        f"For this run: runyard metrics {run.id} --pattern {shlex.quote(pattern)}"
    )


def apply_patterns(run: Run, patterns: list[str]) -> None:
    """What the patterns find takes the place of all that was read from the run's printed text."""
    for pattern in patterns:
        try:
            names = re.compile(pattern).groupindex
        except re.error as error:
            raise UserError(f"'{pattern}' is not a regular expression: {error}.") from None
        if not names.keys() - {"step"}:
            raise UserError(f"'{pattern}' names no metric. Name one with a group such as (?P<loss>\\S+).")
    if run.record().job.recipe is not None:
        raise UserError(f"run {run.id} ran a recipe, which records its own metrics, so no pattern applies.")
    if (outcome := run.latest().outcome()) is None:
        raise UserError(f"run {run.id} has not ended. Apply the pattern after it ends.")
    attempts = [attempt for attempt in run.attempts() if attempt.log_path.exists()]
    if not any(len(row) > 1 for attempt in attempts for row in _rows_in(attempt, patterns, 1)):
        raise UserError(
            f"no line of run {run.id}'s log gives a number by that pattern, so nothing was changed."
        )
    step = 0
    for attempt in attempts:
        first = step + 1 if attempt.request().job.resume is not None else 1
        step = _rewrite(attempt, _rows_in(attempt, patterns, first), is_last=attempt == attempts[-1]) or step
    run.latest().write_outcome(msgspec.structs.replace(outcome, metrics=last_values(run)))


def _rewrite(attempt: Attempt, rows: Iterable[Row], *, is_last: bool) -> int:
    """Returns the highest step. `metrics.json` shares the file, so it is read again."""
    names: dict[str, None] = {}
    step, encode = 0, msgspec.json.Encoder().encode_lines
    with replacing(attempt.path / SCRAPED) as draft, draft.open("wb") as file:
        for row in rows:
            file.write(encode([row]))
            names |= dict.fromkeys(row)
            step = max(step, row["step"])
        if is_last:
            with contextlib.suppress(OSError, UnreadableMetrics):
                file.write(encode(read_metrics_file(attempt.run.output_dir / NAME, StepCounter(), step)))
    declare(
        attempt, (Declaration(name=name, source="pattern", file=SCRAPED) for name in names if name != "step")
    )
    return step


def _rows_in(attempt: Attempt, patterns: list[str], first_step: int) -> Iterator[Row]:
    reader = PatternReader(patterns, first_step)
    for lines in _lines_of(attempt.log_path):
        yield from reader.read(lines)


def _lines_of(path: Path, start: int = 0) -> Iterator[list[str]]:
    lines = Lines()
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(_CHUNK):
            yield lines.feed(chunk)
    yield lines.feed(b"\n")

"""Patterns for a run that has ended: suggesting one from its log, applying some to it, and undoing that."""

import contextlib
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from runyard.base.errors import UserError
from runyard.base.files import replacing
from runyard.printed.lines import Lines
from runyard.printed.metrics_file import NAME, UnreadableMetrics, read_metrics_file
from runyard.printed.patterns import PatternReader, suggest_pattern
from runyard.store.metrics import Row, RowReader, StepCounter, last_values
from runyard.store.records import Outcome
from runyard.store.run import Attempt, Run
from runyard.store.sources import SCRAPED, SOURCES, Declaration, Sources, declare

_CHUNK = 1 << 16
_TAIL = 1 << 18
_REWRITTEN = (SOURCES, SCRAPED)
_MOST_LISTED = 10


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


def apply_patterns(run: Run, patterns: list[str]) -> str:
    """What the patterns find takes the place of all that was read from the printed text. Returns a notice."""
    for pattern in patterns:
        try:
            names = re.compile(pattern).groupindex
        except re.error as error:
            raise UserError(f"'{pattern}' is not a regular expression: {error}.") from None
        if not names.keys() - {"step"}:
            raise UserError(f"'{pattern}' names no metric. Name one with a group such as (?P<loss>\\S+).")
    if run.record().job.recipe is not None:
        raise UserError(f"run {run.id} ran a recipe, which records its own metrics, so no pattern applies.")
    outcome = _outcome_of(run)
    attempts = [attempt for attempt in run.attempts() if attempt.log_path.exists()]
    if not any(len(row) > 1 for attempt in attempts for row in _rows_in(attempt, patterns, 1)):
        raise UserError(
            f"no line of run {run.id}'s log gives a number by that pattern, so nothing was changed."
        )
    replaced = list(dict.fromkeys(name for attempt in attempts for name in _printed_names(attempt)))
    step = 0
    for attempt in attempts:
        _keep_originals(attempt)
        first = step + 1 if attempt.request().job.resume is not None else 1
        step = _rewrite(attempt, _rows_in(attempt, patterns, first), is_last=attempt == attempts[-1]) or step
    run.latest().write_outcome(msgspec.structs.replace(outcome, metrics=last_values(run)))
    listed = ", ".join(replaced[:_MOST_LISTED])
    if len(replaced) > _MOST_LISTED:
        listed += f" and {len(replaced) - _MOST_LISTED} more"
    done = f"This replaced what was read from run {run.id}'s log: {listed}. " if replaced else ""
    return f"{done}To go back to the first reading: runyard metrics {run.id} --reset-pattern"


def reset_patterns(run: Run) -> str:
    """Brings back what was read while the run ran. Returns a notice."""
    outcome = _outcome_of(run)
    paths = [attempt.path / name for attempt in run.attempts() for name in _REWRITTEN]
    if not (kept := [path for path in paths if _original(path).exists()]):
        return f"Run {run.id} has its first reading already, so nothing was changed."
    for path in kept:
        _original(path).replace(path)
    run.latest().write_outcome(msgspec.structs.replace(outcome, metrics=last_values(run)))
    return f"Run {run.id} has its first reading again."


def _outcome_of(run: Run) -> Outcome:
    if (outcome := run.latest().outcome()) is None:
        raise UserError(f"run {run.id} has not ended. Read its log again after it ends.")
    return outcome


def _printed_names(attempt: Attempt) -> list[str]:
    sources = Sources(attempt)
    names = dict.fromkeys(name for row in RowReader(attempt.path / SCRAPED).read() for name in row)
    printed = (name for name in names if name != "step" and sources.source_of(SCRAPED, name) != NAME)
    return [name for name in printed if sources.counts(SCRAPED, name)]


def _original(path: Path) -> Path:
    return path.with_name(f"{path.name}.original")


def _keep_originals(attempt: Attempt) -> None:
    for path in (attempt.path / name for name in _REWRITTEN):
        if not _original(path).exists():
            path.touch()
            with replacing(_original(path)) as draft:
                shutil.copy(path, draft)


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
    yield from reader.finish()


def _lines_of(path: Path, start: int = 0) -> Iterator[list[str]]:
    lines = Lines()
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(_CHUNK):
            yield lines.feed(chunk)
    yield lines.feed(b"\n")

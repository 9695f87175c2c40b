"""The settings that scripts reported, beside those that were typed."""

import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

from runyard.spec.job import Job
from runyard.spec.values import as_text, flatten
from runyard.store.reported import read_reported
from runyard.store.run import Run
from runyard.store.status import Summary

_TIME_STAMP = re.compile(r"\d{4}-\d\d-\d\d|\d\d[-:]\d\d[-:]\d\d|\d{8}")
_INCIDENTAL = re.compile(r"(?:.*[._-])?(?:id|pid|port|time|timestamp|date)", re.IGNORECASE)


def reported_of(summary: Summary, *, contradicting: bool = False) -> dict[str, Any]:
    """Without those that were typed, as `batch_size` is by `--batch-size`, unless `contradicting`."""
    job = summary.record.job
    if job.recipe is not None or not (reported := read_reported(summary.run)):
        return {}
    typed = set(map(plain_key, flatten(job.config)))
    untyped = {key: value for key, value in reported.items() if plain_key(key) not in typed}
    return untyped | contradictions(job, reported) if contradicting else untyped


def overruled(summary: Summary) -> dict[str, Any]:
    """By typed key, the values that the script reported in place of the typed ones."""
    job, outcome = summary.record.job, summary.state.outcome
    if job.recipe is not None or not job.config:
        return {}
    read = _reported_numbers if outcome else _reported_numbers.__wrapped__
    if not (reported := read(summary.run.folder, outcome.time if outcome else 0)):
        return {}
    pairs = ((key, typed, reported.get(plain_key(key))) for key, typed in flatten(job.config).items())
    return {
        key: used for key, typed, used in pairs if _differs(typed, used) and not _INCIDENTAL.fullmatch(key)
    }


@functools.lru_cache(maxsize=20_000)
def _reported_numbers(folder: str, ended: float) -> dict[str, float]:
    """An ended run's settings hold until it has ended again."""
    reported = read_reported(Run(folder)).items()
    return {plain_key(key): value for key, value in reported if isinstance(value, int | float)}


def contradictions(job: Job, reported: dict[str, Any]) -> dict[str, Any]:
    """The reported switches and numbers that are not as typed. Text is often rewritten, as a path is."""
    typed = {plain_key(key): value for key, value in flatten(job.config).items()}
    return {key: value for key, value in reported.items() if _differs(typed.get(plain_key(key)), value)}


def _differs(typed: Any, reported: Any) -> bool:
    if not isinstance(typed, int | float) or not isinstance(reported, int | float):
        return False
    if isinstance(typed, bool) or isinstance(reported, bool):  # a switch may stand for a number
        return bool(typed) != bool(reported) and isinstance(reported, bool)
    return not math.isclose(typed, reported, rel_tol=1e-6)


def plain_key(key: str) -> str:
    """One spelling for a setting as it is typed and as it is reported."""
    return key.lstrip("+").replace("-", "_")


def telling_settings(summaries: Sequence[Summary]) -> dict[str, list[Any]]:
    """The reported settings that tell apart runs which were typed alike, with every run's value or None.

    Names, folders and whatever follows from a seed are left out, or no two runs would ever be averaged.
    """
    reported = [reported_of(summary) for summary in summaries]
    having = [(summary, values) for summary, values in zip(summaries, reported, strict=True) if values]
    alike: dict[Hashable, list[dict[str, Any]]] = {}  # but for seeds and code
    of_one_code: dict[Hashable, list[dict[str, Any]]] = {}
    repeats: dict[Hashable, list[dict[str, Any]]] = {}
    for summary, values in having:
        job, code = summary.record.job, summary.record.code
        typed = {**flatten(job.config), **job.env}
        unseeded = as_text({key: value for key, value in typed.items() if "seed" not in key.lower()})
        seeds = as_text([value for key, value in {**typed, **values}.items() if "seed" in key.lower()])
        alike.setdefault(unseeded, []).append(values)
        of_one_code.setdefault((unseeded, code and code.stored), []).append(values)
        repeats.setdefault((unseeded, code and code.stored, seeds), []).append(values)
    incidental, of_outside = _differing(of_one_code), _differing(repeats)
    home = str(summaries[0].run.path.parent) if summaries else ""
    columns = {}
    for key in _differing(alike):
        column = [values.get(key) for values in reported]
        texts = [value for value in column if isinstance(value, str)]
        if _INCIDENTAL.fullmatch(key) or any(home in text or _TIME_STAMP.search(text) for text in texts):
            continue
        if "seed" in key.lower() or key not in incidental or (key in of_outside and not texts):
            columns[key] = column
    return columns


def _differing(groups: dict[Hashable, list[dict[str, Any]]]) -> dict[str, None]:
    """In order, the keys whose values differ within a group."""
    found: dict[str, None] = {}
    for group in groups.values():
        first: dict[str, Any] = {}
        for values in group:
            found |= {key: None for key, value in values.items() if first.setdefault(key, value) != value}
    return found

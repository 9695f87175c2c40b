"""The table of runs. It is filtered, sorted and cut into pages here, so that the browser gets few rows."""

import contextlib
import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.goals import Goal
from runyard.store.home import Home
from runyard.store.query.describe import describe_run, remark, varying_keys
from runyard.store.query.live import Followed
from runyard.store.query.results import Results, headline_metrics, metric_names, read_results, verdict
from runyard.store.query.select import check_key, condition_test, sort_by, value_of
from runyard.store.status import LIVE, Summary
from runyard.ui.containment import check_for_values
from runyard.ui.references import as_references, named_runs
from runyard.ui.table_view import at_of

PAGE = 100
DAMAGED = "damaged"
_MOST_SETTINGS, _MOST_METRICS = 5, 2
_SIGN = re.compile(r"\s*(<=|>=|!=|==|=|<|>)\s*")
_REFERENCES = re.compile(r"(?:s?\d+|\d+-\d+)(?:,(?:s?\d+|\d+-\d+))*,?")


@dataclass(frozen=True, kw_only=True)
class Query:
    words: str = ""
    status: str = ""
    sort: str = "id"
    descending: bool = True
    columns: Sequence[str] | None = None  # as `config.KEY` or `metrics.NAME`; None chooses them
    metrics: Sequence[str] = ()  # to choose, in place of the most telling ones
    at: str | None = None
    goals: Mapping[str, Goal] | None = None
    page: int = 1
    page_size: int = PAGE


def run_table(home: Home, everything: list[Followed], query: Query) -> dict[str, Any]:
    readable = {one.run.id: one for one in everything if one.summary}
    known = [one.summary for one in everything if one.summary]
    is_live = any(summary.state.status in LIVE for summary in known)
    results = _filtered(home, known, query)
    summaries = results.summaries
    damaged = [] if query.words.strip() else [one for one in everything if one.damage]
    counts = Counter(map(verdict, summaries)) + Counter({DAMAGED: len(damaged)})
    if query.status:
        summaries = [summary for summary in summaries if verdict(summary) == query.status]
        damaged = damaged if query.status == DAMAGED else []
    keys = varying_keys(readable[one.run.id].settings for one in summaries)
    swept = {key for one in summaries if one.record.trial for key in one.record.trial.values or ()}
    settings = [f"config.{key}" for key in sorted(keys, key=lambda key: key not in swept)]
    metrics = [f"metrics.{name}" for name in metric_names(summaries)]
    columns = query.columns
    if columns is None:
        names = query.metrics or [*filter(None, [results.best]), *headline_metrics(summaries, _MOST_METRICS)]
        columns = [*(f"metrics.{name}" for name in dict.fromkeys(names)), *settings[:_MOST_SETTINGS]]
    rows: list[Summary | Followed] = [*sort_by(summaries, query.sort, query.descending), *damaged]
    if damaged and query.sort == "id":
        rows.sort(key=lambda row: row.run.id, reverse=query.descending)
    pages = max(1, -(-len(rows) // query.page_size))
    page = min(max(query.page, 1), pages)
    return {
        "rows": [_row(row, columns) for row in rows[(page - 1) * query.page_size : page * query.page_size]],
        "columns": columns,
        "choices": list(dict.fromkeys([*metrics, *settings, *columns])),
        "goals": {key: results.goals.of(key.removeprefix("metrics.")) for key in columns if key in metrics},
        "taken": results.taken,
        "at": at_of(results),
        "references": as_references(summary.run.id for summary in summaries),
        "counts": counts,
        "matching": len(rows),
        "total": len(everything),
        "page": page,
        "pages": pages,
        "live": is_live,
    }


def _row(row: Summary | Followed, columns: Sequence[str]) -> dict[str, Any]:
    if isinstance(row, Followed):
        return {"id": row.run.id, "status": DAMAGED, "reason": row.damage}
    described = describe_run(row)
    del described["config"], described["metrics"], described["path"]
    cells = [_cell(row, key) for key in columns]
    return {**described, "remark": remark(row.state), "step": row.metrics.get("step"), "cells": cells}


def _cell(summary: Summary, key: str) -> Any:
    value, name = value_of(summary, key), key.removeprefix("metrics.")
    return "NaN" if value is None and name != key and name in summary.metrics else value


def _words(text: str) -> list[str]:
    text = re.sub(r"(?<=\d),\s+(?=s?\d)", ",", _SIGN.sub(r"\1", text))
    try:
        return shlex.split(text)
    except ValueError:  # a quote that is still being typed, or an apostrophe
        return text.split()


def _filtered(home: Home, known: list[Summary], query: Query) -> Results:
    """As in `ls`, conditions test the values that are shown, and a sweep's runs have the sweep's `at`."""
    words = _words(query.words)
    conditions = [word for word in words if _is_condition(word, known)]
    others, summaries = [word for word in words if word not in conditions], known
    for word in others:
        summaries = list(filter(_word_test(home, word), summaries))
    sweeps = list(filter(None, map(home.sweep, others)))
    rules = sweeps[0].record() if len(sweeps) == 1 else None
    metrics = [key.removeprefix("metrics.") for key in query.columns or () if key.startswith("metrics.")]
    check_for_values(summaries, query.at, rules)
    results = read_results(
        summaries, query.at, metrics=metrics or query.metrics, goals=query.goals, sweep=rules
    )
    summaries = results.summaries
    for condition in conditions:
        summaries = list(filter(condition_test(condition, known), summaries))
    return results._replace(summaries=summaries)


def _is_condition(word: str, summaries: list[Summary]) -> bool:
    """A sweep's run names hold text such as `lr=0.1`. That is searched for only if it is no condition."""
    key, *rest = _SIGN.split(word)
    if not rest or not any(word in summary.record.job.name for summary in summaries):
        return bool(rest)
    try:
        check_key(key, summaries)
    except UserError:
        return False
    return len(rest) == 2


def _word_test(home: Home, word: str) -> Callable[[Summary], bool]:
    """Numbers, ranges and sweeps with commas between; else text in a name, tag, note, recipe or status."""
    if _REFERENCES.fullmatch(word):
        with contextlib.suppress(UserError):
            numbers = {run.id for run in named_runs(home, word)[0]}
            return lambda summary: summary.run.id in numbers
    wanted = word.casefold()

    def has_text(summary: Summary) -> bool:
        job = summary.record.job
        texts = (
            job.name,
            job.description,
            job.recipe or "",
            summary.state.status,
            *summary.tags,
            *summary.notes,
        )
        return wanted in "\n".join(texts).casefold()

    return has_text

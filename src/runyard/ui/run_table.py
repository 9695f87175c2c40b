"""The table of runs. It is filtered, sorted and cut into pages here, so that the browser gets few rows."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runyard.base.errors import UserError
from runyard.store.home import Home
from runyard.store.query.describe import describe_run, remark, varying_keys
from runyard.store.query.live import Followed
from runyard.store.query.results import headline_metrics, metric_names
from runyard.store.query.select import condition_test, sort_by, value_of
from runyard.store.status import LIVE, Summary

PAGE = 100
DAMAGED = "damaged"
_MOST_SETTINGS, _MOST_METRICS = 5, 2
_SIGN = re.compile(r"\s*(<=|>=|!=|==|=|<|>)\s*")


@dataclass(frozen=True, kw_only=True)
class Query:
    words: str = ""
    status: str = ""
    sort: str = "id"
    descending: bool = True
    columns: Sequence[str] | None = None  # as `config.KEY` or `metrics.NAME`; None chooses them
    page: int = 1
    page_size: int = PAGE


def run_table(home: Home, everything: list[Followed], query: Query) -> dict[str, Any]:
    readable = {one.run.id: one for one in everything if one.summary}
    summaries = [one.summary for one in everything if one.summary]
    is_live = any(summary.state.status in LIVE for summary in summaries)
    for test in [_word_test(home, word, summaries) for word in _words(query.words)]:
        summaries = list(filter(test, summaries))
    damaged = [] if query.words.strip() else [one for one in everything if one.damage]
    counts = Counter(summary.state.status for summary in summaries) + Counter({DAMAGED: len(damaged)})
    if query.status:
        summaries = [summary for summary in summaries if summary.state.status == query.status]
        damaged = damaged if query.status == DAMAGED else []
    keys = varying_keys(readable[one.run.id].settings for one in summaries)
    swept = {key for one in summaries if one.record.trial for key in one.record.trial.values or ()}
    settings = [f"config.{key}" for key in sorted(keys, key=lambda key: key not in swept)]
    metrics = [f"metrics.{name}" for name in metric_names(summaries)]
    columns = query.columns
    if columns is None:
        headline = [f"metrics.{name}" for name in headline_metrics(summaries, _MOST_METRICS)]
        columns = [*headline, *settings[:_MOST_SETTINGS]]
    rows: list[Summary | Followed] = [*sort_by(summaries, query.sort, query.descending), *damaged]
    if damaged and query.sort == "id":
        rows.sort(key=lambda row: row.run.id, reverse=query.descending)
    pages = max(1, -(-len(rows) // query.page_size))
    page = min(max(query.page, 1), pages)
    return {
        "rows": [_row(row, columns) for row in rows[(page - 1) * query.page_size : page * query.page_size]],
        "columns": columns,
        "choices": list(dict.fromkeys([*metrics, *settings, *columns])),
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
    text = _SIGN.sub(r"\1", text)
    try:
        return shlex.split(text)
    except ValueError:  # a quote that is still being typed, or an apostrophe
        return text.split()


def _word_test(home: Home, word: str, summaries: list[Summary]) -> Callable[[Summary], bool]:
    """A condition, a number, a range or a sweep; else text to find in a name, tag, note, recipe or status."""
    if _SIGN.search(word) and not any(word in summary.record.job.name for summary in summaries):
        return condition_test(word, summaries)
    if re.fullmatch(r"s?\d+|\d+-\d+", word):
        try:
            numbers = {run.id for run in home.select([word])}
            return lambda summary: summary.run.id in numbers
        except UserError:
            pass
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

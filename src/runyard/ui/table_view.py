"""A table of results over seeds, as data for the page and for reports."""

from typing import Any

from runyard.store.query.describe import varying_settings
from runyard.store.query.results import Results, metric_names
from runyard.store.query.seeds import is_seed
from runyard.store.query.table import Cell, Column, Table
from runyard.store.query.table_text import caption
from runyard.store.status import LIVE

_MOST_ROWS = 500


def table_view(table: Table) -> dict[str, Any]:
    summaries = table.results.summaries
    cut = f"Only the first {_MOST_ROWS} of {len(table.rows):,} rows are shown. An export has them all."
    return {
        "keys": table.keys,
        "pivot": table.layout.pivot,
        "columns": [column._asdict() for column in table.columns],
        "rows": [
            {
                "settings": list(row.group.settings.values()),
                "cells": [_cell(*pair) for pair in zip(row.cells, table.columns, strict=True)],
                "counts": row.group.verdicts(*table.metrics),
                "runs": [summary.run.id for summary in row.group.runs],
            }
            for row in table.rows[:_MOST_ROWS]
        ],
        "caption": caption(table),
        "at": at_of(table.results),
        "has_baseline": bool(table.baseline),
        "notes": [f"Warning: {text}." for text in table.warnings[:10]]
        + [cut] * (len(table.rows) > _MOST_ROWS),
        "shown": table.metrics,
        "metrics": metric_names(summaries),
        "settings": [key for key in varying_settings(summaries) if not is_seed(key)],
        "runs": [summary.run.id for summary in summaries],
        "live": any(summary.state.status in LIVE for summary in summaries),
    }


def at_of(results: Results) -> str:
    """The `--at` that takes these values."""
    return f"best:{results.best}" if results.best else "last"


def _cell(cell: Cell, column: Column) -> dict[str, Any]:
    result = cell.statistic and cell.statistic._asdict()
    if result and cell.margin is not None:
        result["deviation"] = cell.margin
    return {
        "result": result,
        "is_best": cell.is_best,
        "runs": cell.runs,
        "counts": cell.group.verdicts(column.metric),
        "comparison": cell.comparison and cell.comparison._asdict(),
    }

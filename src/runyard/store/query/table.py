"""A table of results over seeds, as data. `table_text` writes it as Markdown, CSV or LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runyard.base.errors import UserError
from runyard.spec.goals import Goal
from runyard.spec.values import as_text
from runyard.store.evaluations import evaluated
from runyard.store.query.describe import varying_settings
from runyard.store.query.reported import overruled
from runyard.store.query.results import Results, check_metrics, headline_metrics, metric_names
from runyard.store.query.seeds import (
    RunGroup,
    Statistic,
    group_runs,
    mixes_libraries,
    seed_of,
    telling_keys,
    with_origins,
)
from runyard.store.query.select import check_key, is_written_as, sort_key, value_of
from runyard.store.query.statistics import Comparison, compare, margin
from runyard.store.status import Summary

_USUAL_METRICS, _MOST_NAMED = 4, 12


@dataclass(frozen=True, kw_only=True)
class Layout:
    metrics: Sequence[str] = ()  # none means the most telling ones
    by: Sequence[str] = ()  # none means every setting that tells runs apart
    pivot: str | None = None  # a setting whose values become columns
    versus: str | None = None  # KEY=VALUE of the baseline
    intervals: bool = False
    confidence: float = 0.95


class Column(NamedTuple):
    metric: str
    goal: Goal | None
    pivot: Any = None  # the pivot's value


@dataclass
class Cell:
    group: RunGroup
    statistic: Statistic | None
    runs: list[int]  # those whose values it averages
    margin: float | None = None  # of the confidence interval
    comparison: Comparison | None = None
    is_best: bool = False

    @property
    def count(self) -> int:
        return self.statistic.runs if self.statistic else 0


class Row(NamedTuple):
    group: RunGroup
    cells: list[Cell]  # one a column


@dataclass
class Table:
    layout: Layout
    results: Results
    keys: list[str]
    columns: list[Column]
    rows: list[Row]
    baseline: str = ""  # its settings, in words
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(column.metric for column in self.columns))


def build_table(results: Results, layout: Layout) -> Table:
    results = results.comparable()
    summaries = results.summaries
    if not summaries:
        raise UserError("there are no runs to put in a table.")
    if not 0 < layout.confidence < 1:
        raise UserError("the confidence must be a number between 0 and 1, such as 0.95.")
    check_metrics(layout.metrics, metric_names(summaries))
    names = list(dict.fromkeys(layout.metrics)) or headline_metrics(
        summaries, 1 if layout.pivot else _USUAL_METRICS
    )
    keys, across = _row_keys(summaries, layout), [layout.pivot] if layout.pivot else []
    pivots = [next(iter(group.settings.values()), None) for group in _in_order(summaries, across)]
    columns = [Column(name, results.goals.of(name), value) for value in pivots for name in names]
    table = Table(layout, results, keys, columns, [])
    for group in _in_order(summaries, keys):
        parts = {
            as_text(next(iter(part.settings.values()), None)): part for part in group_runs(group.runs, across)
        }
        cells = [
            _cell(parts.get(as_text(one.pivot), RunGroup({}, [])), one.metric, layout) for one in columns
        ]
        table.rows.append(Row(group, cells))
        table.warnings += filter(None, map(_mixture, parts.values()))
    _mark_best(table)
    if layout.versus is not None:
        _compare_with_baseline(table, layout.versus)
    _note_sources(table)
    return table


def _row_keys(summaries: list[Summary], layout: Layout) -> list[str]:
    needed = [layout.pivot] if layout.pivot else []
    if layout.versus is not None:
        key, sign, _ = layout.versus.partition("=")
        if not sign or key == layout.pivot:
            raise UserError(
                "--versus must name the baseline's row as KEY=VALUE, with a key other than that of --pivot."
            )
        needed.append(key)
    for key in (*layout.by, *needed):
        _check_setting(key, summaries)
    keys = list(layout.by)
    if not keys:
        keys = with_origins(summaries, [*telling_keys(summaries, list(varying_settings(summaries))), *needed])
        if layout.pivot:  # a data set's path or number of classes would give each data set its own rows
            columns = group_runs(summaries, [layout.pivot])
            keys = [key for key in keys if any(len(group_runs(one.runs, [key])) > 1 for one in columns)]
    return [key for key in dict.fromkeys([*keys, *needed]) if key != layout.pivot]


def _check_setting(key: str, summaries: list[Summary]) -> None:
    check_key(key, summaries)
    is_unset = all(group.settings[key] is None for group in group_runs(summaries, [key]))
    if is_unset and any(value_of(summary, key) is not None for summary in summaries):
        raise UserError(f"a table groups runs by their settings, and '{key}' is not a setting.")


def _in_order(summaries: Sequence[Summary], keys: Sequence[str]) -> list[RunGroup]:
    return sorted(group_runs(summaries, keys), key=lambda group: list(map(sort_key, group.settings.values())))


def _cell(group: RunGroup, metric: str, layout: Layout) -> Cell:
    found = group.statistic(metric)
    cell = Cell(group, found, [summary.run.id for summary in group.counted(metric)])
    if layout.intervals and found is not None and found.deviation is not None:
        cell.margin = margin(found.deviation, found.runs, layout.confidence)
    return cell


def _mark_best(table: Table) -> None:
    """As in a ranking, a setting with a diverged seed is not the best."""
    for place, column in enumerate(table.columns):
        cells = [row.cells[place] for row in table.rows]
        sound = [
            (cell, cell.statistic.mean)
            for cell in cells
            if cell.statistic and not cell.group.unstable([column.metric])
        ]
        if column.goal is not None and sound and len(cells) > 1:
            best = (max if column.goal == "maximize" else min)(mean for _, mean in sound)
            for cell, mean in sound:
                cell.is_best = mean == best


def _compare_with_baseline(table: Table, versus: str) -> None:
    """Of several baseline rows, a row takes the one that agrees with it in what tells those apart."""
    key, _, text = versus.partition("=")
    baselines = [row for row in table.rows if is_written_as(row.group.settings[key], text)]
    if not baselines:
        values = dict.fromkeys(as_text(row.group.settings[key]) for row in table.rows)
        raise UserError(f"no row has {versus}. The values of {key} are {', '.join(values)}.")
    apart = [name for name in table.keys if len({as_text(row.group.settings[name]) for row in baselines}) > 1]
    shared = {name: value for name, value in baselines[0].group.settings.items() if name not in apart}
    table.baseline = " ".join(
        f"{name}={as_text(value)}" for name, value in shared.items() if value is not None
    )
    table.baseline = (table.baseline or versus) + (f" with the same {', '.join(apart)}" if apart else "")

    def place(row: Row) -> str:
        return as_text([row.group.settings[name] for name in apart])

    by_place = {place(row): row for row in baselines}
    for row in table.rows:
        baseline = by_place.get(place(row))
        if baseline is None:
            table.warnings.append(f"no baseline has the {', '.join(apart)} of {_numbers(row.group.runs)}")
        elif baseline is not row:
            for column, ours, theirs in zip(table.columns, row.cells, baseline.cells, strict=True):
                if ours.statistic and theirs.statistic:
                    sides = _by_seed(ours.group, column.metric), _by_seed(theirs.group, column.metric)
                    ours.comparison = compare(*sides, table.layout.confidence)


def _by_seed(group: RunGroup, metric: str) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for summary in group.counted(metric):
        values.setdefault(seed_of(summary), []).append(summary.metrics[metric] or 0)
    return values


def _mixture(group: RunGroup) -> str | None:
    """A mean over seeds misleads if its runs differ in anything else, or repeat a seed."""
    done = group.having("done")
    if len(done) < 2:
        return None
    records = [summary.record for summary in done]
    faults = telling_keys(done, list(varying_settings(done)))
    if len({record.code and record.code.digest for record in records}) > 1:
        faults.append("code")
    if mixes_libraries(done):
        faults.append("libraries")
    if len({as_text(record.data) for record in records}) > 1:
        faults.append("data")
    if faults:
        return f"one row averages runs that differ in {', '.join(faults)}: {_numbers(done)}"
    if len(set(map(seed_of, done))) < len(done):
        return f"one row has the same settings and seed more than once: {_numbers(done)}"
    return None


def _note_sources(table: Table) -> None:
    """Says which values came from `runyard eval`, which are left out, and which settings a script gave."""
    done = [summary for summary in table.results.summaries if summary.state.status == "done"]
    is_at_best = table.results.best is not None
    stored = [
        (summary, evaluated(summary.run, int(summary.metrics.get("step") or 0) if is_at_best else None))
        for summary in done
        if summary.record.job.recipe and summary.state.outcome
    ]
    for name in table.metrics:
        used = [
            found[name].evaluation
            for summary, found in stored
            if name in found and summary.state.outcome and name not in (summary.state.outcome.metrics or ())
        ]
        if steps := sorted({evaluation.step for evaluation in used}):
            span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
            table.notes.append(f"{name} is from runyard eval, at {span}.")
        if len({evaluation.data for evaluation in used}) > 1 and not table.layout.pivot:
            table.warnings.append(f"{name} was not evaluated on the same data in every run")
            for row in table.rows:
                row.cells[table.metrics.index(name)].is_best = False
    table.warnings += filter(None, [table.results.why_withheld(table.metrics)])
    for key in (*table.keys, table.layout.pivot):
        if others := [one for one in table.results.summaries if key in overruled(one)]:
            table.notes.append(
                f"{key} is as the script reported it, and not as typed, in {_numbers(others)}."
            )


def _numbers(summaries: Sequence[Summary]) -> str:
    numbers = ", ".join(str(summary.run.id) for summary in summaries[:_MOST_NAMED])
    return f"run{'s' * (len(summaries) > 1)} {numbers}{', ...' * (len(summaries) > _MOST_NAMED)}"

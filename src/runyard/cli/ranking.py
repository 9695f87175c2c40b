"""The ranked table that a sweep ends with."""

import re
from collections import Counter

from runyard.base.console import notice
from runyard.base.errors import did_you_mean
from runyard.cli.output import cell, format_table
from runyard.store.grouping import RunGroup, Statistic, group_runs, headline_metrics, is_seed, metric_names
from runyard.store.home import Home
from runyard.store.status import summarize_all
from runyard.store.sweeps import Sweep

_MOST_ROWS = 50
_HIGHER_IS_BETTER = re.compile(r"acc|bleu|f1|auc|reward|score|recall|precision|rouge", re.IGNORECASE)


def print_ranking(sweep: Sweep) -> None:
    rules = sweep.record()
    summaries = summarize_all(Home(sweep.home).existing(rules.runs))
    metric = rules.metric or next(iter(headline_metrics(summaries, 1)), None)
    maximize = rules.goal == "maximize" or (
        rules.metric is None and bool(_HIGHER_IS_BETTER.search(metric or ""))
    )
    if rules.metric and rules.metric not in (names := metric_names(summaries)) and names:
        notice(f"warning: no trial reported {rules.metric}. {did_you_mean(rules.metric, names)}")
    keys = [key for key in rules.keys if not is_seed(key)]

    def result(group: RunGroup) -> Statistic | None:
        return group.statistic(metric or "") or group.statistic(metric or "", ["stopped"])

    def order(group: RunGroup) -> tuple[bool, bool, float]:
        found = result(group)
        return found is None, not group.having("done"), found.mean * (-1 if maximize else 1) if found else 0

    groups = sorted(group_runs(summaries, keys), key=order)
    rows = [
        [
            str(rank) if result(group) else "-",
            *(cell(group.settings[key]) for key in keys),
            *([format_statistic(result(group))] if metric else []),
            _statuses(group),
            ",".join(str(run.run.id) for run in group.runs[:8]) + (",..." if len(group.runs) > 8 else ""),
        ]
        for rank, group in enumerate(groups[:_MOST_ROWS], start=1)
    ]
    by = f", {'highest' if maximize else 'lowest'} {cell(metric)} first" if metric else ""
    print(f"\nsweep {sweep.label} ({cell(rules.name)}){by}")
    print(format_table(["rank", *keys, *([metric] if metric else []), "status", "runs"], rows))
    if len(groups) > _MOST_ROWS:
        print(f"... and {len(groups) - _MOST_ROWS:,} more: runyard table {sweep.label}")


def format_statistic(found: Statistic | None) -> str:
    if found is None:
        return "-"
    return cell(found.mean) if found.deviation is None else f"{cell(found.mean)} ± {found.deviation:.2g}"


def _statuses(group: RunGroup) -> str:
    counts = Counter(run.state.status for run in group.runs)
    return ", ".join(
        f"{number} {status}" if len(group.runs) > 1 else status for status, number in counts.items()
    )

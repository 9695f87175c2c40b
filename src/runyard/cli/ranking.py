"""The ranked table that a sweep ends with."""

from collections import Counter

from runyard.base.console import notice
from runyard.base.errors import did_you_mean
from runyard.cli.output import cell, format_table
from runyard.store.home import Home
from runyard.store.query.seeds import RunGroup, Statistic, metric_names, rank
from runyard.store.status import summarize_all
from runyard.store.sweeps import Sweep

_MOST_ROWS = 50


def print_ranking(sweep: Sweep) -> None:
    rules = sweep.record()
    summaries = summarize_all(Home(sweep.home).existing(rules.runs))
    if rules.metric and rules.metric not in (names := metric_names(summaries)) and names:
        notice(f"warning: no trial reported {rules.metric}. {did_you_mean(rules.metric, names)}")
    metric, maximize, keys, groups = rank(rules, summaries)
    rows = [
        [
            str(place) if group.result(metric) else "-",
            *(cell(group.settings[key]) for key in keys),
            *([format_statistic(group.result(metric))] if metric else []),
            _statuses(group),
            ",".join(str(run.run.id) for run in group.runs[:8]) + (",..." if len(group.runs) > 8 else ""),
        ]
        for place, group in enumerate(groups[:_MOST_ROWS], start=1)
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

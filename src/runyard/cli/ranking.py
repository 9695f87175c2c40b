"""The ranked table that a sweep ends with."""

import shlex
from collections.abc import Mapping

from runyard.base.console import notice
from runyard.base.errors import did_you_mean
from runyard.cli.output import cell, format_table
from runyard.spec.goals import Goal
from runyard.store.home import Home
from runyard.store.query.ranking import rank
from runyard.store.query.results import metric_names
from runyard.store.query.seeds import RunGroup, Statistic
from runyard.store.status import summarize_all
from runyard.store.sweeps import Sweep

_MOST_ROWS = 50


def print_ranking(sweep: Sweep, at: str | None = None, goals: Mapping[str, Goal] | None = None) -> None:
    rules = sweep.record()
    summaries = summarize_all(Home(sweep.home).existing(rules.runs))
    if rules.metric and rules.metric not in (names := metric_names(summaries)) and names:
        notice(f"warning: no trial reported {rules.metric}. {did_you_mean(rules.metric, names)}")
        notice(f"To compare the trials by another metric: runyard table {sweep.label} -m METRIC")
    ranking = rank(rules, summaries, at=at, goals=goals)
    metric, keys, groups = ranking.metric, ranking.keys, ranking.groups
    rows = [
        [
            str(place) if ranking.goal and group.result(metric) else "-",
            *(cell(group.settings[key]) for key in keys),
            *([_result(group, metric)] if metric else []),
            _statuses(group, metric),
            ",".join(str(run.run.id) for run in group.runs[:8]) + (",..." if len(group.runs) > 8 else ""),
        ]
        for place, group in enumerate(groups[:_MOST_ROWS], start=1)
    ]
    print(f"\nsweep {sweep.label} ({cell(rules.name)}), {cell(ranking.caption)}")
    print(format_table(["rank", *keys, *([metric] if metric else []), "status", "runs"], rows))
    if len(groups) > _MOST_ROWS:
        print(f"... and {len(groups) - _MOST_ROWS:,} more: runyard table {sweep.label}")
    if metric and ranking.goal is None:
        notice(
            cell(f"To rank them: runyard show {sweep.label} --goal {shlex.quote(f'{metric}=max')} (or =min)")
        )


def _result(group: RunGroup, metric: str) -> str:
    """With its count, if that is not the number of runs that are done."""
    found, done = group.result(metric), group.verdicts(metric)["done"]
    return format_statistic(found) + (f" (n={found.runs})" if found and done and found.runs != done else "")


def format_statistic(found: Statistic | None) -> str:
    if found is None:
        return "-"
    return cell(found.mean) if found.deviation is None else f"{cell(found.mean)} ± {found.deviation:.2g}"


def _statuses(group: RunGroup, metric: str | None) -> str:
    counts = group.verdicts(metric)
    return ", ".join(
        f"{number} {status}" if len(group.runs) > 1 else status for status, number in counts.items()
    )

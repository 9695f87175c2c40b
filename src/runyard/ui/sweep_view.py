"""Sweeps as data for the page and for reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from runyard.store.query.describe import timestamp
from runyard.store.query.ranking import rank
from runyard.store.query.results import metric_names
from runyard.store.query.seeds import RunGroup
from runyard.store.records import DamagedRecord
from runyard.store.status import LIVE, Summary
from runyard.store.sweeps import Sweep, SweepRecord

_MOST_GROUPS = 2000


def sweep_list(sweeps: Sequence[Sweep], summaries: Mapping[int, Summary]) -> dict[str, Any]:
    """Newest first."""
    rows: list[dict[str, Any]] = []
    for sweep in reversed(sweeps):
        try:
            rules = sweep.record()
        except (DamagedRecord, OSError) as error:
            rows.append({"id": sweep.number, "damage": str(error)})
            continue
        if trials := [summaries[number] for number in rules.runs if number in summaries]:
            ranking = rank(rules, trials)
            best = _group(ranking.groups[0], ranking.metric)
            rows.append({**_facts(sweep, rules, trials), "metric": ranking.metric, "best": best})
    return {"sweeps": rows, "live": any(row.get("live") for row in rows)}


def sweep_view(
    sweep: Sweep, trials: Sequence[Summary], metric: str | None = None, goal: str | None = None
) -> dict[str, Any]:
    rules = sweep.record()
    ranking = rank(rules, trials, metric, goal)
    return {
        **_facts(sweep, rules, trials),
        "metric": ranking.metric,
        "maximize": ranking.goal == "maximize",
        "metrics": metric_names(trials),
        "keys": ranking.keys,
        "groups": [_group(group, ranking.metric) for group in ranking.groups[:_MOST_GROUPS]],
        "left_out": max(0, len(ranking.groups) - _MOST_GROUPS),
    }


def _facts(sweep: Sweep, rules: SweepRecord, trials: Sequence[Summary]) -> dict[str, Any]:
    return {
        "id": sweep.number,
        "name": rules.name,
        "method": rules.method,
        "created": timestamp(rules.created),
        "keys": rules.keys,
        "counts": Counter(trial.state.status for trial in trials),
        "live": any(trial.state.status in LIVE for trial in trials),
    }


def _group(group: RunGroup, metric: str | None) -> dict[str, Any]:
    result, so_far = group.result(metric), group.statistic(metric or "", ["running"])
    return {
        "settings": list(group.settings.values()),
        "result": result and result._asdict(),
        "so_far": so_far and so_far.mean,
        "counts": Counter(run.state.status for run in group.runs),
        "runs": [run.run.id for run in group.runs],
    }

"""Sweeps as data for the page and for reports.

A heat map needs two swept parameters with up to 30 values each. A cell is the best over any other parameters.
"""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from runyard.base.errors import RunyardError, UserError
from runyard.spec.goals import Goal
from runyard.spec.sweep import read_parameters
from runyard.spec.values import from_json, lookup, plain
from runyard.store.query.describe import timestamp
from runyard.store.query.ranking import rank
from runyard.store.query.results import metric_names, verdict
from runyard.store.query.seeds import RunGroup
from runyard.store.status import LIVE, Summary
from runyard.store.sweeps import Sweep, SweepRecord
from runyard.ui.containment import check_for_values
from runyard.ui.table_view import at_of

_MOST_GROUPS = 2000


def sweep_list(sweeps: Sequence[Sweep], summaries: Mapping[int, Summary]) -> dict[str, Any]:
    """Newest first."""
    rows: list[dict[str, Any]] = []
    for sweep in reversed(sweeps):
        try:
            rules = sweep.record()
            if trials := [summaries[number] for number in rules.runs if number in summaries]:
                check_for_values(trials, None, rules)
                ranking = rank(rules, trials)
                best = ranking.best and _group(ranking.best, ranking.metric)
                rows.append(
                    {**_facts(sweep, rules, trials, ranking.metric), "caption": ranking.caption, "best": best}
                )
        except (RunyardError, OSError) as error:
            rows.append({"id": sweep.number, "damage": str(error)})
    return {"sweeps": rows, "live": any(row.get("live") for row in rows)}


def sweep_view(
    sweep: Sweep,
    trials: Sequence[Summary],
    metric: str | None = None,
    goal: str | None = None,
    at: str | None = None,
    goals: Mapping[str, Goal] | None = None,
) -> dict[str, Any]:
    rules = sweep.record()
    check_for_values(trials, at, rules)
    ranking = rank(rules, trials, metric, goal, at, goals)
    return {
        **_facts(sweep, rules, trials, ranking.metric),
        "goal": ranking.goal,
        "caption": ranking.caption,
        "at": at_of(ranking.results),
        "metrics": metric_names(trials),
        "parameters": rules.keys,
        "keys": ranking.keys,
        "log_keys": _drawn_by_logarithm(rules),
        "groups": [_group(group, ranking.metric) for group in ranking.groups[:_MOST_GROUPS]],
        "left_out": max(0, len(ranking.groups) - _MOST_GROUPS),
    }


def _drawn_by_logarithm(rules: SweepRecord) -> list[str]:
    with contextlib.suppress(KeyError, TypeError, UserError):  # a pack may leave the job file out
        written = plain(lookup(from_json(rules.blueprint), "draft.data.sweep.parameters"))
        parameters = read_parameters(written, lambda _: "")
        return [key for key, parameter in parameters.items() if getattr(parameter, "log", False)]
    return []


def _facts(sweep: Sweep, rules: SweepRecord, trials: Sequence[Summary], metric: str | None) -> dict[str, Any]:
    return {
        "id": sweep.number,
        "name": rules.name,
        "method": rules.method,
        "created": timestamp(rules.created),
        "keys": rules.keys,
        "metric": metric,
        "counts": Counter(verdict(trial, [metric] if metric else []) for trial in trials),
        "live": any(trial.state.status in LIVE for trial in trials),
    }


def _group(group: RunGroup, metric: str | None) -> dict[str, Any]:
    result, so_far = group.result(metric), group.statistic(metric or "", ["running"])
    return {
        "settings": list(group.settings.values()),
        "result": result and result._asdict(),
        "so_far": so_far and so_far.mean,
        "counts": group.verdicts(metric),
        "runs": [run.run.id for run in group.runs],
    }

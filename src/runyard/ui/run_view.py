"""One run, and the differences of two, as data for the page and for reports."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from runyard.spec.values import flatten
from runyard.store.query.describe import describe_fully, settings_of, varying_keys
from runyard.store.query.diff import (
    changed_files,
    code_patch,
    differences,
    differing_commands,
    is_data_unknown,
)
from runyard.store.query.results import headline_metrics, verdict
from runyard.store.records import DamagedRecord
from runyard.store.snapshots import Snapshots
from runyard.store.status import LIVE, Summary
from runyard.ui.containment import check_whole_path
from runyard.ui.series import TOKENS, Series

_RECENT_POINTS, _MOST_METRICS = 50, 3
_MOST_PATCH_LINES, _MOST_FORKS = 5000, 200


def run_view(summary: Summary, series: Series, others: Mapping[int, Summary]) -> dict[str, Any]:
    run = summary.run
    training = next(filter(None, (attempt.training() for attempt in reversed(run.attempts()))), None)
    return {
        **describe_fully(summary),
        "config": flatten(summary.record.job.config),
        "headline": headline_metrics([summary], _MOST_METRICS),
        "live": summary.state.status in LIVE,
        "total_steps": training and training.total_steps,
        "throughput": _throughput(series),
        "lineage": _lineage(summary, others),
    }


def diff_view(first: Summary, second: Summary) -> dict[str, Any]:
    home = first.run.path.parent
    try:
        for checksums in changed_files(first, second).values():
            for sha256 in filter(None, checksums):
                check_whole_path(Snapshots(home).content_path(sha256), home)
        patch = code_patch(first, second)
    except OSError as error:
        raise DamagedRecord(f"a snapshot cannot be read: {error}") from None
    return {
        "runs": [_brief(first), _brief(second)],
        "sections": _differences(first, second),
        "unknown": ["data"] if is_data_unknown(first, second) else [],
        "patch": patch[:_MOST_PATCH_LINES],
        "patch_left_out": max(0, len(patch) - _MOST_PATCH_LINES),
        "live": first.state.status in LIVE or second.state.status in LIVE,
    }


def _differences(*pair: Summary) -> dict[str, dict[str, Any]]:
    """With the commands as they ran, and NaN apart from a metric that is absent."""
    sections: dict[str, dict[str, Any]] = dict(differences(*pair))
    sections["settings"] |= differing_commands(pair[0], pair[1], sections["settings"])
    for name in {**pair[0].metrics, **pair[1].metrics}:
        values = [_metric_cell(summary, name) for summary in pair]
        if values[0] != values[1]:
            sections["results"][name] = values
    return sections


def _metric_cell(summary: Summary, name: str) -> float | str | None:
    value = summary.metrics.get(name)
    return "NaN" if value is None and name in summary.metrics else value


def _throughput(series: Series) -> dict[str, float | None]:
    """The median of what the job reported, and the pace of its latest steps."""
    rates, tokens = series.points("tokens_per_s").values, series.points(TOKENS).values
    rates = rates[np.isfinite(rates)]
    densest = max(map(series.points, series.names()), key=lambda points: len(points.steps), default=None)
    pace = None
    if densest is not None:
        steps, _, times = densest.where(slice(-_RECENT_POINTS, None))
        if len(steps) > 1 and (seconds := times[-1] - times[0]) > 0:
            pace = float((steps[-1] - steps[0]) / seconds)
    return {
        "tokens_per_s": float(np.median(rates)) if len(rates) else None,
        "tokens": float(tokens[-1]) if len(tokens) else None,
        "steps_per_s": pace,
    }


def _lineage(summary: Summary, others: Mapping[int, Summary]) -> list[dict[str, Any]]:
    """Its ancestors, the run, and its own forks, each with its depth. Empty for a run that stands alone."""
    line = [summary]
    while (parent := line[0].record.parent) and parent.id in others and others[parent.id] not in line:
        line.insert(0, others[parent.id])
    rows = [{"id": parent.id, "depth": 0, "status": "removed"}] if parent and parent.id not in others else []
    forks = [one for one in others.values() if one.record.parent and one.record.parent.id == summary.run.id]
    depth = len(rows)
    for place, one in enumerate([*line, *forks[:_MOST_FORKS]]):
        origin = one.record.parent
        changes = _changes(others[origin.id], one) if origin and origin.id in others else {}
        facts = {"forked": origin is not None, "step": origin and origin.step, "changes": changes}
        rows.append({**_brief(one), "depth": depth + min(place, len(line)), **facts})
    return rows if len(rows) > 1 else []


def _changes(parent: Summary, fork: Summary) -> dict[str, Any]:
    settings = settings_of(fork)
    return {key: settings.get(key) for key in varying_keys([settings_of(parent), settings])}


def _brief(summary: Summary) -> dict[str, Any]:
    return {"id": summary.run.id, "name": summary.record.job.name, "status": verdict(summary)}

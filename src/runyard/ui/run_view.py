"""One run, and the differences of two, as data for the page and for reports."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from runyard.spec.values import flatten
from runyard.store.query.describe import describe_fully, settings_of, varying_keys
from runyard.store.query.diff import changed_files, code_patch, differences
from runyard.store.query.results import headline_metrics
from runyard.store.records import DamagedRecord
from runyard.store.samples import Sample, samples
from runyard.store.snapshots import Snapshots
from runyard.store.status import LIVE, Summary
from runyard.ui.containment import check_whole_path
from runyard.ui.series import TOKENS, Series

_RECENT_POINTS, _MOST_METRICS = 50, 3
_MOST_PATCH_LINES, _MOST_FORKS, _LONGEST_SAMPLE = 5000, 200, 200_000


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
        "samples": [
            {"step": sample.step, "name": sample.name, "is_picture": sample.is_picture}
            for sample in samples(run)
        ],
    }


def sample_text(sample: Sample) -> dict[str, Any]:
    with sample.path.open(encoding="utf-8", errors="replace") as file:
        return {"text": file.read(_LONGEST_SAMPLE), "is_cut": bool(file.read(1))}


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
        "sections": differences(first, second),
        "patch": patch[:_MOST_PATCH_LINES],
        "patch_left_out": max(0, len(patch) - _MOST_PATCH_LINES),
        "live": first.state.status in LIVE or second.state.status in LIVE,
    }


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
    return {key: settings[key] for key in varying_keys([settings_of(parent), settings])}


def _brief(summary: Summary) -> dict[str, Any]:
    return {"id": summary.run.id, "name": summary.record.job.name, "status": summary.state.status}

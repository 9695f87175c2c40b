"""Groups runs that differ only in their seeds, and ranks the groups by their results."""

import hashlib
import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runyard.spec.values import as_text, flatten
from runyard.store.query.describe import settings_of
from runyard.store.query.diff import data_of
from runyard.store.status import Summary
from runyard.store.sweeps import SweepRecord

_SEED = re.compile(r"(?:.*[._-])?seeds?|.*[a-z]Seed", re.IGNORECASE)
_USUAL_METRICS = (
    "valid/loss",
    "val/loss",
    "val_loss",
    "valid_loss",
    "eval_loss",
    "eval/loss",
    "loss",
    "train/loss",
)
_GAUGES = {"lr", "grad_norm", "tokens_per_s", "tokens", "epoch", "seconds", "loss_scale", "skipped_updates"}


class Statistic(NamedTuple):
    mean: float
    deviation: float | None  # of the sample; None for a single value
    runs: int


@dataclass(frozen=True)
class RunGroup:
    settings: dict[str, Any]
    runs: list[Summary]

    def having(self, *statuses: str) -> list[Summary]:
        return [run for run in self.runs if run.state.status in statuses]

    def statistic(self, metric: str, statuses: Sequence[str] = ("done",)) -> Statistic | None:
        """Only finished runs count, since a failed one's last value is not a result."""
        values = [value for run in self.having(*statuses) if (value := run.metrics.get(metric)) is not None]
        if not values:
            return None
        return Statistic(
            statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values)
        )

    def result(self, metric: str | None) -> Statistic | None:
        """What a sweep ranks by: the finished runs' value, else that of the runs that it stopped early."""
        return self.statistic(metric or "") or self.statistic(metric or "", ["stopped"])


def is_seed(key: str) -> bool:
    return _SEED.fullmatch(key) is not None


def group_runs(summaries: Sequence[Summary], keys: Sequence[str]) -> list[RunGroup]:
    groups: dict[str, RunGroup] = {}
    for summary in summaries:
        known = {"name": summary.record.job.name, **settings_of(summary)}
        if summary.record.trial is not None:  # a swept key need not be a leaf of the config
            known = {**(summary.record.trial.values or {}), **known}
        settings = {key: _LABELS[key](summary) if key in _LABELS else known.get(key) for key in keys}
        groups.setdefault(as_text(settings), RunGroup(settings, [])).runs.append(summary)
    return list(groups.values())


def with_origins(summaries: Sequence[Summary], keys: Sequence[str]) -> list[str]:
    """`keys`, and one for code or data where finished runs with equal settings differ in that."""
    groups = [group.having("done") for group in group_runs(summaries, keys)]
    mixes_code = any(len(set(map(_code_label, runs))) > 1 for runs in groups)
    return [*keys, *["(code)"] * mixes_code, *["(data)"] * any(map(_mixes_data, groups))]


def _code_label(summary: Summary) -> str | None:
    code, trial = summary.record.code, summary.record.trial
    if code is None:
        return None
    if code.digest is None:
        return f"unknown, s{trial.sweep}" if trial else f"unknown, run {summary.run.id}"
    return code.digest[:8]


def _known_data(summary: Summary) -> dict[str, Any]:
    job = summary.record.job
    # 0.1.0 stored guesses about a command's data.
    return data_of(summary) if job.recipe or job.inputs is not None else {}


def _mixes_data(runs: Sequence[Summary]) -> bool:
    seen: dict[str, str] = {}
    return any(
        seen.setdefault(key, value) != value for run in runs for key, value in _known_data(run).items()
    )


def _data_label(summary: Summary) -> str:
    return hashlib.sha256(ascii(sorted(_known_data(summary).items())).encode()).hexdigest()[:8]


_LABELS = {"(code)": _code_label, "(data)": _data_label}


def by_interest(names: Iterable[str]) -> list[str]:
    """Each name once: the usual measures of quality first, and the trainer's gauges last."""
    places = {
        **dict.fromkeys(_GAUGES, 1),
        **{name: at - len(_USUAL_METRICS) for at, name in enumerate(_USUAL_METRICS)},
    }
    return sorted(dict.fromkeys(names), key=lambda name: places.get(name, 0))


def metric_names(summaries: Sequence[Summary]) -> list[str]:
    names = by_interest(itertools.chain.from_iterable(summary.metrics for summary in summaries))
    return [name for name in names if name != "step"]


def headline_metrics(summaries: Sequence[Summary], most: int) -> list[str]:
    """The metrics worth a column: no echoes of settings, and none of the trainer's gauges."""
    settings = {key for summary in summaries[:100] for key in flatten(summary.record.job.config)}
    return [name for name in metric_names(summaries) if name not in settings | _GAUGES][:most]


_HIGHER_IS_BETTER = re.compile(r"acc|bleu|f1|auc|reward|score|recall|precision|rouge", re.IGNORECASE)


class Ranking(NamedTuple):
    metric: str | None
    maximize: bool
    keys: list[str]
    groups: list[RunGroup]


def rank(
    rules: SweepRecord, summaries: Sequence[Summary], metric: str | None = None, goal: str | None = None
) -> Ranking:
    """By the sweep's own metric and goal, unless others are given. With no goal, the name suggests one."""
    metric = metric or rules.metric or next(iter(headline_metrics(summaries, 1)), None)
    if goal is None and (metric == rules.metric or (rules.metric is None and rules.goal == "maximize")):
        goal = rules.goal
    maximize = goal == "maximize" if goal else bool(_HIGHER_IS_BETTER.search(metric or ""))
    keys = with_origins(summaries, [key for key in rules.keys if not is_seed(key)])

    def order(group: RunGroup) -> tuple[bool, bool, float]:
        found = group.result(metric)
        return found is None, not group.having("done"), found.mean * (-1 if maximize else 1) if found else 0

    return Ranking(metric, maximize, keys, sorted(group_runs(summaries, keys), key=order))

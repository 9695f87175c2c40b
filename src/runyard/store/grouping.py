"""Groups runs that differ only in their seeds, and sums up each group's results."""

import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runyard.spec.values import as_text, flatten
from runyard.store.status import Summary
from runyard.store.views import settings_of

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
        settings = {key: known.get(key) for key in keys}
        groups.setdefault(as_text(settings), RunGroup(settings, [])).runs.append(summary)
    return list(groups.values())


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

"""Orders a sweep's trials, best first, with seeds taken together."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from runyard.store.grouping import RunGroup, group_runs, headline_metrics, is_seed
from runyard.store.status import Summary
from runyard.store.sweeps import SweepRecord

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
    keys = [key for key in rules.keys if not is_seed(key)]

    def order(group: RunGroup) -> tuple[bool, bool, float]:
        found = group.result(metric)
        return found is None, not group.having("done"), found.mean * (-1 if maximize else 1) if found else 0

    return Ranking(metric, maximize, keys, sorted(group_runs(summaries, keys), key=order))

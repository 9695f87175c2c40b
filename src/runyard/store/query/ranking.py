"""Ranks a sweep's settings by their results."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runyard.spec.goals import Goal, read_goal
from runyard.store.query.results import ENDS, Goals, Results, headline_metrics, read_results
from runyard.store.query.seeds import RunGroup, group_runs, telling_keys, with_origins
from runyard.store.status import Summary
from runyard.store.sweeps import SweepRecord

_MOST_CANDIDATES = 20


class Ranking(NamedTuple):
    metric: str | None
    goal: Goal | None  # without one the groups stay in the sweep's order, and none is the best
    keys: list[str]
    groups: list[RunGroup]
    results: Results

    @property
    def caption(self) -> str:
        """The metric, its direction, and which values were taken."""
        if self.metric is None:
            return "no metric has been reported"
        if reason := self.results.why_withheld([self.metric]):
            return f"{self.results.taken}, not ranked: {reason}"
        if self.goal is None:
            return (
                f"{self.results.taken}, not ranked: it is not known whether a higher or a lower "
                f"{self.metric} is better"
            )
        return f"{ENDS[self.goal]} {self.metric} first, by {self.results.taken}"

    @property
    def best(self) -> RunGroup | None:
        has_one = self.goal is not None and self.groups and self.groups[0].result(self.metric)
        return self.groups[0] if has_one else None


def _usual_metric(rules: SweepRecord, summaries: Sequence[Summary]) -> str | None:
    """For a sweep that names none: the most telling one that can be ranked."""
    names = headline_metrics(summaries, _MOST_CANDIDATES)
    rankable = () if rules.declared_goal else filter(Goals(summaries, sweep=rules).of, names)
    return next(itertools.chain(rankable, names), None)


def rank(
    rules: SweepRecord,
    summaries: Sequence[Summary],
    metric: str | None = None,
    goal: str | None = None,
    at: str | None = None,
    goals: Mapping[str, Goal] | None = None,
) -> Ranking:
    """By the sweep's own metric, goal and `at`, unless others are given. `goal` is for the ranked metric."""
    metric = metric or rules.metric or _usual_metric(rules, summaries)
    given = dict(goals or {})
    if metric is not None and (direction := read_goal(goal or "")):
        given.setdefault(metric, direction)
    names = [metric] if metric else []
    results = read_results(summaries, at, metrics=names, goals=given, sweep=rules).comparable()
    direction = results.goals.of(metric) if metric else None
    keys = with_origins(summaries, telling_keys(summaries, rules.keys))
    groups = group_runs(results.summaries, keys)

    def order(group: RunGroup) -> tuple[bool, float, bool, float]:
        found = group.result(metric)
        cost = found.mean * (-1 if direction == "maximize" else 1) if found else 0
        return found is None, len(group.unstable(names)) / len(group.runs), not group.having("done"), cost

    return Ranking(metric, direction, keys, sorted(groups, key=order) if direction else groups, results)

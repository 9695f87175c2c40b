"""Early stopping and targets. Each trial's supervisor applies them, so a sweep needs no controller."""

import math

from runyard.store.metrics import AttemptReader, by_step
from runyard.store.query.results import trial_value
from runyard.store.run import Attempt
from runyard.store.sweeps import Halving, Sweep, SweepRecord


class EarlyStopper:
    def __init__(self, attempt: Attempt, sweep: Sweep, rules: SweepRecord, earlier_steps: list[int]) -> None:
        """`earlier_steps` are those at which earlier attempts reported the metric."""
        self._run = attempt.run
        self._sweep = sweep
        self._rules = rules
        self._reader = AttemptReader(attempt)
        self._steps = earlier_steps
        self._rung = 0
        while (
            rules.early_stop
            and self._steps
            and self._position(rules.early_stop) >= self._milestone(rules.early_stop)
        ):
            self._rung += 1

    def verdict(self) -> str | None:
        """Look at the new values of the metric. Returns why the trial should stop, if it should."""
        metric, halving, target = self._rules.metric or "", self._rules.early_stop, self._rules.target
        for row in by_step(row for row in self._reader.read() if metric in row):
            if target is not None and self._rules.cost(row[metric]) <= self._rules.cost(target):
                self._sweep.target_path.touch()
            if halving is None or (self._steps and row["step"] <= self._steps[-1]):
                continue
            self._steps.append(row["step"])
            if reason := self._check(halving, row[metric]):
                return reason
        return None

    def _check(self, halving: Halving, value: float | None) -> str | None:
        while self._position(halving) >= self._milestone(halving):
            if self._rules.at != "last" and value is not None:  # one that has diverged stays the worst
                value = trial_value(self._rules, self._run, self._steps[-1])
            costs = sorted(map(self._rules.cost, self._sweep.report_rung(self._rung, self._run.id, value)))
            self._rung += 1
            passing = max(1, math.floor(len(costs) / halving.factor))
            if self._rules.cost(value) > costs[passing - 1]:
                rank = f"not in the best {passing} of {len(costs)}"
                return f"its {self._rules.metric} at step {self._steps[-1]} was {rank}"
        return None

    def _position(self, halving: Halving) -> int:
        return len(self._steps) if halving.unit == "report" else self._steps[-1]

    def _milestone(self, halving: Halving) -> float:
        milestone = halving.min_step * halving.factor**self._rung
        return math.inf if halving.max_step is not None and milestone >= halving.max_step else milestone

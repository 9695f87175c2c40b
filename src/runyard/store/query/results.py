"""The one reader of results: which end of a metric is best, and at which step a run's values are taken.

Listings, tables, rankings, searches, the page and the report all take their summaries from `read_results`.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from runyard.base.errors import UserError, did_you_mean
from runyard.spec.goals import Goal, goal_of_name, measure_of, read_goal, split_of
from runyard.spec.values import flatten
from runyard.store.evaluations import with_evaluations
from runyard.store.records import DamagedRecord, Values
from runyard.store.run import Run
from runyard.store.sources import declared_goal
from runyard.store.status import Summary
from runyard.store.sweeps import Sweep, SweepRecord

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
_TIMING_WORDS = {"time", "runtime", "elapsed", "eta", "ms", "sec", "second", "seconds", "speed", "fps", "sps"}
_WHOLE_LOSS_WORDS = {"loss", "total", "epoch", "step", "batch", "avg", "average", "mean", "running"}
_RECORD_WORDS = {"best", "min", "lowest"}  # such a loss starts at infinity
ENDS: dict[Goal, str] = {"minimize": "lowest", "maximize": "highest"}


class Goals:
    """A metric's direction: by the user, else the runs' sweeps, else their scripts, else its name."""

    def __init__(
        self,
        summaries: Sequence[Summary],
        given: Mapping[str, Goal] | None = None,
        sweep: SweepRecord | None = None,
    ) -> None:
        self._summaries, self._sweep = summaries, sweep
        self._known: dict[str, Goal | None] = dict(given or {})

    def of(self, metric: str) -> Goal | None:
        if metric not in self._known:
            self._known[metric] = self._find(metric)
        return self._known[metric]

    def _find(self, metric: str) -> Goal | None:
        declared = {
            read_goal(rules.declared_goal)
            for rules in self.sweeps
            if rules.declared_goal and (rules.metric or self._headline) == metric
        }
        declared = declared or set(self.by_scripts(metric))
        if declared:  # runs that disagree leave it open
            return declared.pop() if len(declared) == 1 else None
        return goal_of_name(metric)

    @functools.cached_property
    def _headline(self) -> str | None:
        """What the goal of a sweep that names no metric is for."""
        return next(iter(headline_metrics(self._summaries, 1)), None)

    def by_scripts(self, metric: str) -> Iterator[Goal]:
        """What each run's script or recipe declared. An evaluation's `NAME@DATA` goes by its NAME."""
        for summary in self._summaries:
            if metric in last_metrics(summary):
                name = metric.partition("@")[0] if summary.record.job.recipe else metric
                if goal := declared_goal(summary.run, name):
                    yield goal

    @functools.cached_property
    def sweeps(self) -> list[SweepRecord]:
        """The sweep that was asked for, or those that made the runs."""
        if self._sweep is not None:
            return [self._sweep]
        members = {one.record.trial.sweep: one.run for one in self._summaries if one.record.trial}
        found = (Sweep(run.path.parent, number).record_if_whole() for number, run in members.items())
        return [rules for rules in found if rules is not None]


class Results(NamedTuple):
    summaries: list[Summary]  # their `metrics` are the values taken
    goals: Goals
    best: str | None  # the metric whose best step they were taken at; None for the last values
    withheld: tuple[str, ...] = ()  # by `comparable`

    @property
    def taken(self) -> str:
        """Which values these are, for a heading or a caption."""
        goal = self.goals.of(self.best) if self.best else None
        return f"values at each run's {ENDS[goal]} {self.best}" if goal else "last values"

    def comparable(self) -> "Results":
        """Without the metrics that a finished run reported only at other steps than its best.

        A score from the end of training is at the best step of just the runs that were still improving,
        and a mean or a ranking of those is biased.
        """
        withheld = {
            name: None
            for summary in self.summaries
            if self.best in summary.metrics and summary.state.status == "done"
            for name in last_metrics(summary)
            if name not in summary.metrics
        }
        if not withheld:
            return self
        summaries = [
            one._replace(metrics={name: one.metrics[name] for name in one.metrics if name not in withheld})
            for one in self.summaries
        ]
        return self._replace(summaries=summaries, withheld=tuple(withheld))

    def why_withheld(self, names: Iterable[str | None]) -> str:
        missing = ", ".join(name for name in names if name and name in self.withheld)
        return missing and f"not every run reported {missing} at its best step, so use --at last for that"


def read_results(
    summaries: Sequence[Summary],
    at: str | None = None,
    *,
    metrics: Sequence[str] = (),
    goals: Mapping[str, Goal] | None = None,
    sweep: SweepRecord | None = None,
) -> Results:
    """`at` is last, best or best:METRIC; by default the sweep's, else last.

    `metrics` are those that the user asked to see, from which a bare `best` takes its metric. Any `at` but
    last reads the runs' metrics files. Without any metric yet, there is nothing to take.
    """
    directions = Goals(summaries, goals, sweep)
    is_sweeps_own = at is None and sweep is not None
    at = at or (sweep.at if sweep else "last")
    kind, _, best = at.partition(":")
    if at != "last" and kind != "best":
        raise UserError(f"--at takes last, best or best:METRIC, not '{at}'.")
    if at == "last" or not (known := metric_names(summaries)):
        return Results(list(summaries), directions, None)
    if not best and is_sweeps_own and sweep is not None:
        best = sweep.metric or ""
    best = best or _metric_for_best(_logged_names(summaries) or known, metrics, directions)
    if not is_sweeps_own:  # whose trials may not have reported it yet
        check_metrics([best], known)
    goal = directions.of(best)
    if goal is None:
        raise UserError(
            f"say whether a higher or a lower {best} is better, with --goal {best}=max or --goal {best}=min."
        )
    return Results([_at_best(summary, best, goal) for summary in summaries], directions, best)


def _metric_for_best(known: list[str], asked: Sequence[str], goals: Goals) -> str:
    """Never a test metric, since choosing a step by it would overstate the result."""
    measures = [measure_of(name) for name in asked]
    asked = [name for name in asked if name in known]
    validation = [name for name in known if split_of(name) == "valid"]
    validation.sort(key=lambda name: measure_of(name) not in measures)
    swept = {rules.metric for rules in goals.sweeps if rules.metric}

    def candidates() -> Iterator[str]:
        yield from (name for name in asked if name in validation)
        yield from swept if len(swept) == 1 else ()
        yield from (name for name in validation if any(goals.by_scripts(name)))
        yield from (name for name in validation if measure_of(name) in measures)
        yield from (name for name in asked if split_of(name) is None)
        yield from filter(goals.of, validation)
        if not validation:
            yield from filter(goals.of, [*asked, *known])

    found = next((name for name in candidates() if split_of(name) != "test"), None)
    if found is None:
        raise UserError(f"name the metric that picks the step, as in --at best:{(validation or known)[0]}.")
    return found


def _logged_names(summaries: Sequence[Summary]) -> list[str]:
    """Those that have a curve, unlike a stored evaluation's."""
    logged = (one.state.outcome.metrics if one.state.outcome else None for one in summaries)
    names = {name for one, own in zip(summaries, logged, strict=True) for name in own or last_metrics(one)}
    return [name for name in metric_names(summaries) if name in names]


def _at_best(summary: Summary, metric: str, goal: Goal) -> Summary:
    run, outcome = summary.run, summary.state.outcome
    values: Values = {}
    if metric in summary.metrics:
        with contextlib.suppress(FileNotFoundError, DamagedRecord):  # removed meanwhile
            read = _kept_best if outcome else _kept_best.__wrapped__
            values = read(run.folder, outcome.time if outcome else 0, metric, goal)
    if values and summary.record.job.recipe:
        values = with_evaluations(run, values, int(values["step"] or 0))
    return summary._replace(metrics=values, ending=last_metrics(summary))


@functools.lru_cache(maxsize=20_000)
def _kept_best(folder: str, ended: float, metric: str, goal: Goal) -> Values:
    """An ended run's values hold until it has ended again."""
    from runyard.store.query.best_step import values_at_best  # imports numpy

    return values_at_best(Run(folder), metric, goal)


def trial_value(rules: SweepRecord, run: Run, until: float) -> float | None:
    """For a sweep with `at: best`: a running trial's result as it stood at a step."""
    from runyard.store.query.best_step import values_at_best

    metric = rules.at.partition(":")[2] or rules.metric or ""
    goal = Goals([], sweep=rules).of(metric)
    return values_at_best(run, metric, goal, until).get(rules.metric or "") if goal else None


def last_metrics(summary: Summary) -> Values:
    return summary.metrics if summary.ending is None else summary.ending


def has_diverged(summary: Summary, metrics: Iterable[str] = ()) -> bool:
    """Whether it failed for that reason, or ended with a loss, or one of `metrics`, that is not finite."""
    state, last = summary.state, last_metrics(summary)
    if state.failure == "diverged":
        return True
    if state.status not in ("done", "stopped") or None not in last.values():
        return False
    return bool(broken_losses(last)) or any(last.get(name, 0) is None for name in metrics)


def broken_losses(last: Values) -> list[str]:
    """The losses that show divergence: a whole loss that is not finite, or all the losses of one split."""
    splits: dict[str, list[str]] = {}
    for name in filter(_is_loss, last):
        splits.setdefault(split_of(name) or "train", []).append(name)
    broken = []
    for names in splits.values():
        own = [name for name in names if last[name] is None]
        if own == names or any(map(_is_whole_loss, own)):
            broken += own
    return broken


def _is_whole_loss(name: str) -> bool:
    return _WHOLE_LOSS_WORDS.issuperset(measure_of(name))


def _is_loss(name: str) -> bool:
    words = measure_of(name)
    if "loss" not in words or not _RECORD_WORDS.isdisjoint(words):
        return False
    return _is_whole_loss(name) or goal_of_name(name) == "minimize"  # unlike `loss_scale`


def verdict(summary: Summary, metrics: Iterable[str] = ()) -> str:
    """A run's status as a result: an exit code of 0 does not hide that it diverged."""
    return "diverged" if has_diverged(summary, metrics) else summary.state.status


def read_goals(words: Iterable[str]) -> dict[str, Goal]:
    """Each word is METRIC=max or METRIC=min."""
    goals = {}
    for word in words:
        metric, _, spelling = word.rpartition("=")
        goal = read_goal(spelling)
        if not metric or goal is None:
            raise UserError(f"a goal must be METRIC=max or METRIC=min, not '{word}'.")
        goals[metric] = goal
    return goals


def check_metrics(asked: Iterable[str], known: Sequence[str]) -> None:
    for name in asked:
        if name not in known:
            raise UserError(f"no run has the metric '{name}'. {did_you_mean(name, known)}")


def by_interest(names: Iterable[str]) -> list[str]:
    """Each name once: the usual measures of quality first, and timings and the trainer's gauges last."""
    places = {
        **dict.fromkeys(_GAUGES, 1),
        **{name: at - len(_USUAL_METRICS) for at, name in enumerate(_USUAL_METRICS)},
    }
    return sorted(dict.fromkeys(names), key=lambda name: places.get(name, int(_is_timing(name))))


def _is_timing(name: str) -> bool:
    return not _TIMING_WORDS.isdisjoint(measure_of(name)) and goal_of_name(name) is None


def metric_names(summaries: Sequence[Summary]) -> list[str]:
    names = by_interest(itertools.chain.from_iterable(map(last_metrics, summaries)))
    return [name for name in names if name != "step"]


def headline_metrics(summaries: Sequence[Summary], most: int) -> list[str]:
    """The metrics worth a column: no echoes of settings, and none of the trainer's gauges."""
    settings = {key for summary in summaries[:100] for key in flatten(summary.record.job.config)}
    return [name for name in metric_names(summaries) if name not in settings | _GAUGES][:most]

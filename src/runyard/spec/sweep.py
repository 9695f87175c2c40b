"""The `sweep:` section of a job file."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from runyard.base.errors import UserError
from runyard.spec.goals import Goal, goal_of_name, read_goal
from runyard.spec.settings import Locate, Settings, located, validate
from runyard.spec.values import Tree, plain

MAX_TRIALS = 100_000


@dataclass(frozen=True)
class Choice:
    values: list[Any]  # as they were written
    weights: list[float] | None = None

    def points(self) -> Sequence[Any] | None:
        return self.values

    def draw(self, generator: random.Random) -> Any:
        return generator.choices(self.values, self.weights)[0]


class _Distribution(Settings):
    step: PositiveInt | PositiveFloat | None = None

    def points(self) -> Sequence[Any] | None:
        """Every possible value in order, or None if they cannot be counted."""
        return None

    def _rounded(self, value: float, origin: float = 0) -> float:
        return value if self.step is None else _tidy(origin + round((value - origin) / self.step) * self.step)


class Range(_Distribution):
    """Both ends included. Two whole numbers give whole numbers; `step` counts from `low`.

    With `round`, a value is drawn from the whole range and then rounded to a multiple of that.
    """

    low: int | float
    high: int | float
    log: bool = False
    round: PositiveInt | PositiveFloat | None = None

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low}) must be below high ({self.high})")
        if self.log and self.low <= 0:
            raise ValueError(f"log: true needs a positive low, not {self.low}")
        if self.step and self.round:
            raise ValueError("give either step or round, not both")
        if (step := self.spacing or self.round) is not None and (self.high - self.low) / step > 1e18:
            raise ValueError("the range holds too many steps")
        return self

    @property
    def spacing(self) -> float | None:
        is_whole = isinstance(self.low, int) and isinstance(self.high, int) and not self.round
        return self.step or (1 if is_whole else None)

    def points(self) -> Sequence[Any] | None:
        if (step := self.spacing) is None:
            return None
        return _Steps(self.low, step, math.floor((self.high - self.low) / step + 1e-9) + 1)

    def draw(self, generator: random.Random) -> Any:
        if self.log:
            return self.nearest(math.exp(generator.uniform(math.log(self.low), math.log(self.high))))
        if (points := self.points()) is None:
            return self.nearest(generator.uniform(self.low, self.high))
        return generator.choice(points)

    def nearest(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        if self.round:
            return _tidy(round(value / self.round) * self.round)
        if (points := self.points()) is None or self.spacing is None:
            return value
        return points[min(round((value - self.low) / self.spacing), len(points) - 1)]


class Normal(_Distribution):
    """With `log`, the value's logarithm is normal."""

    mean: float
    deviation: PositiveFloat
    log: bool = False

    def draw(self, generator: random.Random) -> Any:
        value = generator.normalvariate(self.mean, self.deviation)
        return self._rounded(math.exp(min(value, 700)) if self.log else value)


class Beta(_Distribution):
    alpha: PositiveFloat
    beta: PositiveFloat

    def draw(self, generator: random.Random) -> Any:
        return self._rounded(generator.betavariate(self.alpha, self.beta))


Parameter = Choice | Range | Normal | Beta


class EarlyStop(Settings):
    """Asynchronous successive halving (ASHA; Li et al., 2020)."""

    min_step: PositiveFloat = 1
    """The first check. The others follow at multiples of it by `factor`."""
    max_step: PositiveFloat | None = None
    """No check from here on."""
    factor: Annotated[float, Field(gt=1)] = 3
    """About one trial in this many passes each check."""
    unit: Literal["step", "report"] = "step"
    """`report` counts values of the metric, not steps."""
    method: Literal["asha"] = "asha"
    """Asynchronous successive halving is the only one."""


def _early_stop(value: Any) -> Any:
    if value is True or isinstance(value, str):
        return {"unit": "report", "method": "asha" if value is True else value}
    return None if value is False else value


def _goal(value: Any) -> Any:
    return read_goal(value) or value if isinstance(value, str) else value


class SweepSettings(Settings):
    method: Literal["grid", "random", "bayes"] = "grid"
    """How trials get their values."""
    parameters: dict[str, Any]
    """By config key: a list of values, or a distribution such as `{low: 1e-5, high: 1e-2, log: true}`."""
    metric: str | None = None
    """What ranks the trials. Without one, the ranking names the metric that it chose."""
    goal: Annotated[Goal | None, BeforeValidator(_goal)] = None
    """Which end of the metric is best. Null leaves that to the script, and then to the metric's name."""
    at: str = "last"
    """Which value counts: `last`, `best`, or `best:METRIC` for the one at another metric's best step."""
    target: float | None = None
    """No further trial starts once one has reached this value."""
    max_trials: PositiveInt | None = None
    """Required for `random` and `bayes`. A larger grid is sampled without being listed. At most 100,000."""
    keep: Literal["sample", "first"] = "sample"
    """Which points of a grid `max_trials` leaves."""
    parallel: PositiveInt | None = None
    """Trials at once. Null is as many as fit; on a cluster, 4 for `bayes`."""
    early_stop: Annotated[EarlyStop | None, BeforeValidator(_early_stop)] = None
    """Ends the trials that lag. `asha` alone checks from the metric's first value."""
    seed: int = 0
    """For the draws. The same file draws the same trials."""

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if not self.parameters:
            raise ValueError("sweep.parameters is empty")
        users = {
            "method: bayes": self.method == "bayes",
            "early_stop": self.early_stop,
            "target": self.target is not None,
            "at: best": self.at == "best",
        }
        if self.metric is None and (user := next((name for name, on in users.items() if on), None)):
            raise ValueError(f"{user} needs sweep.metric, such as valid/loss")
        kind, _, other = self.at.partition(":")
        if self.at != "last" and kind != "best":
            raise ValueError(f"`at` must be last, best or best:METRIC, not '{self.at}'")
        if other and other != self.metric and goal_of_name(other) is None:
            raise ValueError(
                f"`at`: the name {other} does not say whether higher or lower is better. "
                "Use the sweep's own metric, or one with a name such as loss or accuracy"
            )
        return self

    @property
    def acts_on_results(self) -> bool:
        """Whether the direction must be known before any trial has run."""
        is_search = self.method == "bayes" or self.early_stop is not None or self.target is not None
        return is_search or self.at in ("best", "best:", f"best:{self.metric}")

    @property
    def settled_goal(self) -> Goal | None:
        return self.goal or (goal_of_name(self.metric or "") if self.acts_on_results else None)


class _Weighted(Settings):
    values: list[Any]
    weights: list[Annotated[float, Field(ge=0)]] | None = None


_KINDS: list[tuple[set[str], type[Range | Normal | Beta]]] = [
    ({"low", "high"}, Range),
    ({"mean", "deviation"}, Normal),
    ({"alpha", "beta"}, Beta),
]


def read_parameters(section: Tree, locate: Locate, prefix: str = "") -> dict[str, Parameter]:
    """`sweep.parameters` by dotted key. A nested mapping of parameters means the same as dotted keys."""
    found: dict[str, Parameter] = {}
    for name, written in section.items():
        key = prefix + name
        try:
            parameter = _read_parameter(written)
        except UserError as error:
            message = f"the sweep parameter {key}: {error}"
            raise UserError(located(locate(f"sweep.parameters.{key}"), message)) from None
        found |= {key: parameter} if parameter else read_parameters(written, locate, f"{key}.")
    return found


def _read_parameter(written: Any) -> Parameter | None:
    if not isinstance(written, dict):
        written = {"values": written if isinstance(written, list) else [written]}
    if "values" in written:
        weights = validate(_Weighted, written).weights
        values = getattr(written["values"], "value", written["values"])
        if not values:
            raise UserError("it has no values.")
        if weights is not None and (len(weights) != len(values) or not sum(weights)):
            raise UserError("give one weight for each value, not all zero.")
        return Choice(list(values), weights)
    scalars = {name for name, value in written.items() if not isinstance(plain(value), dict | list)}
    for names, kind in _KINDS:
        if names & scalars:
            return validate(kind, written)
    if scalars or not written:
        raise UserError("write a list of values, or a range such as {low: 1e-5, high: 1e-2, log: true}.")
    return None


@dataclass(frozen=True)
class _Steps(Sequence[float]):
    first: float
    step: float
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return _tidy(self.first + range(self.length)[index] * self.step)


def _tidy(value: float) -> float:
    """0.30000000000000004 as 0.3."""
    return value if isinstance(value, int) else float(f"{value:.12g}")

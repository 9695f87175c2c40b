"""Expands a grid or random sweep into the values of its trials."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.sweep import MAX_TRIALS, Choice, Parameter, SweepSettings
from runyard.spec.values import Tree, as_text

_REDRAWS = 50


def grid_size(parameters: dict[str, Parameter]) -> int | None:
    """The number of combinations, or None if a parameter is continuous."""
    axes = [parameter.points() for parameter in parameters.values()]
    return None if None in axes else math.prod(len(axis) for axis in axes if axis is not None)


def expand(settings: SweepSettings, parameters: dict[str, Parameter], trials: int | None) -> list[Tree]:
    """The same settings give the same trials, and a higher limit only adds to them.

    For a Bayesian sweep these are random stand-ins: each trial's real values are picked when it starts.
    """
    if settings.method != "grid":
        assert trials is not None
        return list(itertools.islice(draws(parameters, settings.seed), _within_limit(trials)))
    axes = [_axis(key, parameter) for key, parameter in parameters.items()]
    size = math.prod(map(len, axes))
    if trials is None or trials >= size:
        _within_limit(size)
        return [dict(zip(parameters, values, strict=True)) for values in itertools.product(*axes)]
    generator = random.Random(settings.seed)
    chosen = set(range(_within_limit(trials) if settings.keep == "first" else 0))
    while len(chosen) < _within_limit(trials):
        chosen.add(generator.randrange(size))
    return [dict(zip(parameters, _point(axes, index), strict=True)) for index in sorted(chosen)]


def draws(parameters: dict[str, Parameter], seed: int) -> Iterator[Tree]:
    """Random trials without end. A small space is nearly used up before a trial repeats."""
    generator = random.Random(seed)
    size = grid_size(parameters)
    seen: set[tuple[str, ...]] = set()
    is_weighted = any(isinstance(one, Choice) and one.weights for one in parameters.values())
    while True:
        for _ in range(1 if is_weighted else _REDRAWS):  # avoiding repeats would even out the weights
            values = {key: parameter.draw(generator) for key, parameter in parameters.items()}
            texts = tuple(map(as_text, values.values()))
            if texts not in seen:
                break
        seen.add(texts)
        if len(seen) == size:
            seen.clear()
        yield values


def _axis(key: str, parameter: Parameter) -> Sequence[Any]:
    if isinstance(parameter, Choice) and parameter.weights is not None:
        raise UserError(f"{key} has weights, which a grid cannot use; set sweep.method=random.")
    if (points := parameter.points()) is None:
        raise UserError(
            f"{key} is continuous, so a grid cannot list it; add `step`, or set sweep.method=random."
        )
    return points


def _point(axes: list[Sequence[Any]], index: int) -> list[Any]:
    values = []
    for axis in reversed(axes):  # the last parameter varies fastest
        index, position = divmod(index, len(axis))
        values.append(axis[position])
    return values[::-1]


def _within_limit(trials: int) -> int:
    if trials > MAX_TRIALS:
        shown = f"{trials:,}" if trials < 10**18 else "over 10^18"
        raise UserError(
            f"the sweep has {shown} trials, and the limit is {MAX_TRIALS:,}; sample it with --max-trials N."
        )
    return trials

"""Gives a step to metrics that a script reports without one, or with one under another name."""

import numbers
from collections.abc import Mapping
from typing import Any

from runyard.spec.values import flatten

FIRST_STEP_VARIABLE = "RUNYARD_FIRST_STEP"

_STEP_NAMES = ("step", "global_step", "_step", "iter", "iteration")
_LARGEST_STEP = 2**62


def numbers_in(tree: Mapping[str, Any]) -> dict[str, float]:
    """The numbers of a nested mapping, by dotted name."""
    found = {name: value for name, value in flatten(tree).items() if isinstance(value, numbers.Real)}
    return {name: _storable(value) for name, value in found.items() if not isinstance(value, bool)}


class StepCounter:
    def __init__(self, first: int = 1) -> None:
        self._step = first
        self._names: set[str] = set()  # reported at this step
        self._has_steps = False
        self._offset = 0
        self._epoch: float | None = None

    def row(self, values: Mapping[str, float]) -> dict[str, float]:
        """`values` with a `step`: its own, else its epoch, else the current one until a name repeats."""
        lowered = {name.lower(): name for name in values}
        own = next(
            (lowered[name] for name in _STEP_NAMES if _is_step(values.get(lowered.get(name, "")))), None
        )
        epoch = values.get(lowered.get("epoch", ""))
        row = {name: value for name, value in values.items() if name not in (own, "step")}
        if own is not None:
            given = int(values[own])
            is_new_epoch = epoch is not None and self._epoch is not None and epoch > self._epoch
            if (
                is_new_epoch and given + self._offset <= self._step
            ):  # the script counts steps within each epoch
                self._offset = self._step + 1 - given
            step, self._has_steps = given + self._offset, True
            self._epoch = self._epoch if epoch is None else epoch
        elif (
            isinstance(epoch, int)
            and _is_step(epoch)
            and not self._has_steps
            and (epoch > self._step or not self._names)
        ):
            step = epoch
        else:
            step = self._step + bool(self._names.intersection(row.keys() - {lowered.get("epoch")}))
        if step != self._step:
            self._step, self._names = step, set()
        self._names.update(row)
        return {"step": step, **row}


def _is_step(value: float | None) -> bool:
    return value is not None and 0 <= value < _LARGEST_STEP and value == int(value)


def _storable(value: Any) -> float:
    if isinstance(value, numbers.Integral) and abs(int(value)) < _LARGEST_STEP:
        return int(value)
    return float(str(value)) if isinstance(value, int) else float(value)

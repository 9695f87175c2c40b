"""Loss weights and the direction of a score, as pure functions. Loads without torch or numpy."""

import functools
import itertools
import math

Weight = float | str
"""A number, or a schedule such as `0:1,100000:0.1,300000:0`."""


@functools.cache
def weight_points(weight: Weight) -> tuple[tuple[int, float], ...]:
    """The steps and values that a weight passes through. Raises ValueError with the reason."""
    text = str(weight)
    try:
        pairs = [point.split(":") for point in text.split(",")] if ":" in text else [["0", text]]
        points = tuple((int(step), float(value)) for step, value in pairs)
    except ValueError:
        raise ValueError(f"'{text}' is neither a number nor a schedule such as 0:1,1000:0.1") from None
    if not all(step >= 0 and 0 <= value < math.inf for step, value in points):
        raise ValueError(f"the steps and values of '{text}' must be finite and at least 0")
    if any(later[0] <= earlier[0] for earlier, later in itertools.pairwise(points)):
        raise ValueError(f"the steps of '{text}' must rise")
    return points


def weight_at(weight: Weight, step: int) -> float:
    """Linear between the points. The first value holds before them, and the last after them."""
    points = weight_points(weight)
    for (start, first), (end, last) in itertools.pairwise(points):
        if step < end:
            return first + (last - first) * max(0, step - start) / (end - start)
    return points[-1][1]


def is_zero(weight: Weight) -> bool:
    return not any(value for _, value in weight_points(weight))


def is_better_higher(metric: str) -> bool:
    return "bleu" in metric.partition("_")[0]

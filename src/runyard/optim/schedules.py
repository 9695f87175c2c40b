"""Learning-rate schedules, as pure functions of the step."""

import math
from typing import Literal

Schedule = Literal["constant", "linear", "cosine", "trapezoid", "inverse_sqrt"]

DECAYING = ("linear", "cosine", "trapezoid")
"""The schedules whose shape depends on where they end."""

_TRAPEZOID_DECAY = 0.4  # the share of the steps after warm-up over which it falls


def rate_factor(schedule: Schedule, step: int, *, warmup: int, end: int, final: float = 0.0) -> float:
    """The share of the peak rate for the update that follows `step` finished steps."""
    if step < warmup:
        return step / warmup
    progress = min(1.0, (step - warmup) / max(1, end - warmup))
    match schedule:
        case "constant":
            return 1.0
        case "linear":
            height = 1 - progress
        case "cosine":
            height = (1 + math.cos(math.pi * progress)) / 2
        case "trapezoid":
            height = min(1.0, (1 - progress) / _TRAPEZOID_DECAY)
        case "inverse_sqrt":
            height = math.sqrt(max(1, warmup) / max(1, step))
    return final + (1 - final) * height

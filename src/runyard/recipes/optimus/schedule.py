"""The weight of the KL term, as a function of the step (Fu et al., 2019)."""

import math


def kl_weight(
    step: int, *, steps: int, beta: float, ratio_zero: float, ratio_increase: float, cycles: int = 1
) -> float:
    """In each cycle it is zero for the share `ratio_zero`, rises over `ratio_increase`, then stays at `beta`.

    `step` counts finished steps. Past `steps`, the last cycle goes on.
    """
    period = steps / cycles
    cycle = min(cycles - 1, ((step + 1) * cycles - 1) // steps)  # the last that starts by this step
    rise = step - cycle * steps // cycles - math.ceil(round(period * ratio_zero, 9))
    if rise <= 0:
        return 0.0
    return beta * min(1.0, rise / (period * ratio_increase)) if ratio_increase else beta

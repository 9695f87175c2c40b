"""Halves the rate when the loss stops falling, as PyTorch's ReduceLROnPlateau does. Loads without torch."""

import math
from collections.abc import Iterable

from runyard.recipes.dalle.config import DalleOptim

_IMPROVEMENT = 1e-4  # a loss must be lower than the best by this share


def plateau_factor(losses: Iterable[float], optim: DalleOptim) -> float:
    """The share of `optim.lr` after these losses. It is worked out afresh, so there is no state to save."""
    factor, best, waited, cooling = 1.0, math.inf, 0, 0
    for loss in losses:
        best, waited = (loss, 0) if loss < best * (1 - _IMPROVEMENT) else (best, waited + 1)
        if cooling:
            cooling, waited = cooling - 1, 0
        if waited > optim.plateau_patience:
            factor, cooling, waited = factor / 2, optim.plateau_cooldown, 0
    return max(factor, optim.plateau_floor / optim.lr) if optim.lr > optim.plateau_floor else 1.0

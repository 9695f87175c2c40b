"""Early stopping, as a pure function of the validation scores. Loads without torch."""

import math
from collections.abc import Iterable

from runyard.train.config import TrainConfig


def patience_is_spent(train: TrainConfig, scores: Iterable[float], *, higher_is_better: bool) -> bool:
    """Whether these scores, oldest first, end the run. A new best score starts the count again."""
    if train.patience is None:
        return False
    best, ties, worse = -math.inf, 0, 0
    for score in scores:
        gain = score if higher_is_better else -score
        if gain > best:
            best, ties, worse = gain, 0, 0
        elif gain == best:
            ties += 1
        elif gain < best:
            worse += 1
    if train.patience_rule == "worse":
        return worse > train.patience
    return ties + worse >= train.patience

"""Makes a long curve short enough to draw. Every `x` is in rising order, and every `y` finite."""

import itertools

import numpy as np
from numpy.typing import NDArray

from runyard.ui.columns import Floats


def extremes(x: Floats, y: Floats, slices: int) -> NDArray[np.intp]:
    """The places of the ends, and of the lowest and highest point in each slice of x, so no spike is lost."""
    if len(x) <= 2 * slices:
        return np.arange(len(x))
    kept = [0, len(x) - 1]
    for start, end in itertools.pairwise([*slice_starts(x, slices).tolist(), len(x)]):
        kept += [start + int(y[start:end].argmin()), start + int(y[start:end].argmax())]
    return np.unique(kept)


def smoothed(x: Floats, y: Floats, share: float, slices: int) -> tuple[Floats, Floats]:
    """A centred moving average over a share of the curve, which does not lag as an exponential one does.

    The window narrows towards the start, where a loss falls too steeply to be averaged with what follows.
    """
    if len(x) > 2 * slices:
        starts = slice_starts(x, slices)
        sizes = np.diff(starts, append=len(x))
        x, y = np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes
    total, count = y.copy(), np.ones(len(y))
    for distance in range(1, round(share * len(y) / 2) + 1):  # running sums would lose all after a huge spike
        total[distance:] += y[:-distance]
        count[distance:] += 1
        total[distance:-distance] += y[2 * distance :]
        count[distance:-distance] += 1
    return x, total / count


def slice_starts(x: Floats, slices: int) -> NDArray[np.intp]:
    """Where each of equally wide slices of x begins, leaving out the empty ones."""
    if len(x) <= 2 * slices:
        return np.arange(len(x))
    return np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], slices, endpoint=False)))

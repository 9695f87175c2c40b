"""Makes a long curve short enough to draw. Every `x` is in rising order, and every `y` finite.

The lowest and highest point of each slice are kept, so that spikes stay.
"""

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
    """Fits a straight line to a window around each point, which neither lags nor bends the curve's end.

    Among evenly spaced points that is the centred moving average. The window narrows towards the start,
    where a loss falls too steeply to be averaged with what follows.
    """
    if len(x) > 2 * slices:
        starts = slice_starts(x, slices)
        sizes = np.diff(starts, append=len(x))
        x, y = np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes
    reach = round(share * len(y) / 2)
    own, offsets = np.arange(len(y))[:, None], np.arange(-reach, reach + 1)
    counts = (np.abs(offsets) <= own) & (own + offsets < len(y))
    window = np.where(counts, own + offsets, own)  # running sums would lose all after a huge spike
    xs, ys = x[window] - x[own], y[window]
    mean_x, mean_y = xs.mean(1, where=counts), ys.mean(1, where=counts)
    apart = np.where(counts, xs - mean_x[:, None], 0)
    spread = (apart**2).sum(1)
    slope = (apart * ys).sum(1) / np.where(spread > 0, spread, np.inf)
    return x, (mean_y - slope * mean_x).clip(ys.min(1), ys.max(1))  # a spike can tilt the line too far


def slice_starts(x: Floats, slices: int) -> NDArray[np.intp]:
    """Where each of equally wide slices of x begins, leaving out the empty ones."""
    if len(x) <= 2 * slices:
        return np.arange(len(x))
    return np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], slices, endpoint=False)))

"""Holds back validation samples by their content or from all over, since files are often sorted."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from runyard.data.order import scrambled


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def held_back(keys: NDArray[np.int64], fraction: float) -> NDArray[np.bool_]:
    """About this share of the samples, and never all. Those with one key stay together."""
    wanted = math.ceil(round(len(keys) * fraction, 9))
    if not wanted:
        return np.zeros(len(keys), np.bool_)
    held: NDArray[np.bool_] = (keys <= np.sort(keys)[wanted - 1]) & (keys < keys.max())
    return held


def share_of(size: int, fraction: float, most: int | None = None) -> int:
    """How many of `size` samples are held back. One at least is left to train on."""
    return max(0, min(math.ceil(round(size * fraction, 6)), most or size, size - 1))


def held_places(size: int, number: int, fraction: float, *, at_end: bool) -> NDArray[np.bool_]:
    """The last `number` of `size` places, or one from each of as many sections.

    Its place in the section varies, since every tenth sample may be of one class. Sections are measured from
    the start, so that adding samples at the end leaves the earlier ones on their sides.
    """
    held = np.zeros(size, np.bool_)
    if at_end or not number:
        held[size - number :] = True
        return held
    length = 1 / fraction if number == share_of(size, fraction) < size - 1 else size / number
    bounds = np.minimum((np.arange(number + 1) * length).round(6).astype(np.int64), size)
    offsets = scrambled(bounds[:-1]) % np.diff(bounds).astype(np.uint64)
    held[bounds[:-1] + offsets.astype(np.int64)] = True
    return held

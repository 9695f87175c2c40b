"""Holds back validation samples by their content, so that the order of a file does not matter."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def held_back(keys: NDArray[np.int64], fraction: float) -> NDArray[np.bool_]:
    """About this share of the samples, and never all. Those with one key stay together."""
    wanted = math.ceil(round(len(keys) * fraction, 9))
    if not wanted:
        return np.zeros(len(keys), np.bool_)
    held: NDArray[np.bool_] = (keys <= np.sort(keys)[wanted - 1]) & (keys < keys.max())
    return held

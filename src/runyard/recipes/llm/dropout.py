"""Dropout in which a token's mask follows from the step, the layer and the tokens up to it.

Each conversation gets ordinary dropout, whatever pass or process it is in. Those that begin alike drop the
same units there, so their common beginning can still be computed once.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runyard.recipes.llm.tree import Ids

_OFFSETS = 2**20
_GOLDEN = 0x9E3779B97F4A7C15


def context_hashes(tokens: Ids) -> NDArray[np.uint64]:
    """For each token, a number that depends on it and on all before it."""
    positions = np.arange(len(tokens), dtype=np.uint64)
    return np.cumsum(_mix(tokens.astype(np.uint64) + (positions << np.uint64(32))), dtype=np.uint64)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    values = values + np.uint64(_GOLDEN)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


class Dropout:
    """The masks of the current pass. Each is a stretch of one random table, so none need be kept."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._widths: list[int] = []
        self._table: Tensor | None = None
        self._offsets = torch.empty(0)

    def add_layer(self, width: int) -> int:
        """Returns the layer's number."""
        self._widths.append(width)
        return len(self._widths) - 1

    def begin(self, hashes: NDArray[np.uint64], seed: int, device: torch.device) -> None:
        """`hashes` has the `context_hashes` of the pass's tokens."""
        generator = np.random.default_rng(seed)
        kept = generator.random(_OFFSETS + max(self._widths), np.float32) >= self.rate
        self._table = torch.from_numpy(kept).to(device).float()
        salts = generator.integers(2**63, size=(len(self._widths), 1), dtype=np.uint64)
        offsets = _mix(hashes + salts) % np.uint64(_OFFSETS)
        self._offsets = torch.from_numpy(offsets.astype(np.int64)).to(device)

    def stop(self) -> None:
        self._table = None

    def masks(self, layer: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """All masks, of ones and zeros, and the one that each token takes."""
        if self._table is None:
            return None, None
        return self._table.unfold(0, self._widths[layer], 1), self._offsets[layer]

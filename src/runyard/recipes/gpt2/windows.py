"""Cuts a stream of tokens into the windows that the model learns from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runyard.data.order import derive_seed
from runyard.data.tokenizers import Ids
from runyard.train.batches import Batch, Draw

_IGNORE = -100  # as in runyard.nn.loss, which needs torch


class Windows:
    """Each window is `context` tokens with the token after each as its target."""

    def __init__(self, tokens: Ids, context: int) -> None:
        self.tokens, self.context = np.asarray(tokens), context

    def count(self, *, training: bool) -> int:
        """Training takes whole windows. Evaluation takes a short last one too, to score every token."""
        whole, rest = divmod(max(0, len(self.tokens) - 1), self.context)
        return whole if training or not rest else whole + 1

    def batch(self, draw: Draw) -> Batch:
        starts = self._shifted(draw) if draw.training else [index * self.context for index in draw.ids]
        windows = [self.tokens[start : start + self.context + 1] for start in starts]
        rows = np.full((len(windows), max(map(len, windows))), _IGNORE, np.int64)
        for row, window in zip(rows, windows, strict=True):
            row[: len(window)] = window
        inputs: dict[str, Any] = {"tokens": rows[:, :-1].clip(min=0), "targets": rows[:, 1:]}
        return Batch(inputs, count=sum(len(window) - 1 for window in windows))

    def _shifted(self, draw: Draw) -> Sequence[int]:
        """Every epoch cuts at another offset, so that a token is not always seen in the same context."""
        per_epoch, valid_starts = self.count(training=True), len(self.tokens) - self.context
        offsets = (derive_seed(draw.seed, "offset", position // per_epoch) for position in draw.positions)
        return [
            (index * self.context + offset % self.context) % valid_starts
            for index, offset in zip(draw.ids, offsets, strict=True)
        ]

"""Cuts a stream of tokens into the windows that the model learns from."""

import itertools
from collections.abc import Sequence

import numpy as np

from runyard.data.order import derive_seed
from runyard.data.tokenizers import Ids
from runyard.train.batches import Batch, Draw

_IGNORE = -100  # as in runyard.nn.loss, which needs torch
_MOST_STRETCHES, _SHORTEST_STRETCH = 20, 128  # a window across two stretches has a break in its text


class Stretches:
    """Parts of a stream, read as one without copying them."""

    def __init__(self, parts: Sequence[Ids]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> Ids:
        start, stop, _ = span.indices(len(self))
        found = zip(self._parts, self._starts, strict=False)
        return np.concatenate([part[max(0, start - at) : max(0, stop - at)] for part, at in found])


def hold_back(tokens: Ids, number: int, *, at_end: bool) -> tuple[Ids | Stretches, Ids | Stretches]:
    """The rest, and `number` tokens: the last, or the ends of several equal sections."""
    kept = len(tokens) - number
    if at_end or (sections := min(_MOST_STRETCHES, number // _SHORTEST_STRETCH)) < 2:
        return np.asarray(tokens[:kept]), np.asarray(tokens[kept:])  # a memmap is slow to slice
    rest, held = [], []
    for index, section in enumerate(np.array_split(np.asarray(tokens), sections)):
        cut = len(section) - (number + sections - 1 - index) // sections
        rest.append(section[:cut])
        held.append(section[cut:])
    return Stretches(rest), Stretches(held)


class Windows:
    """Each window is `context` tokens with the token after each as its target.

    Evaluation with a `stride` follows Hugging Face's perplexity guide instead: a window of `context` tokens
    starts every `stride`, and scores those that are new to it, but never its first.
    """

    def __init__(self, tokens: Ids | Stretches, context: int, stride: int | None = None) -> None:
        self.tokens, self.context, self.stride = tokens, context, stride

    def count(self, *, training: bool) -> int:
        """Training takes whole windows. Evaluation takes a short last one too, to score every token."""
        targets = max(0, len(self.tokens) - 1)
        if training:
            return targets // self.context
        if self.stride is None:
            return -(-targets // self.context)
        reaching_the_end = 1 + max(0, -((self.context - len(self.tokens)) // self.stride))
        return min(reaching_the_end, -(-targets // self.stride))  # a lone last token has no window

    def batch(self, draw: Draw) -> Batch:
        stride = None if draw.training else self.stride
        starts = self._shifted(draw) if draw.training else [at * (stride or self.context) for at in draw.ids]
        windows = [self.tokens[start : start + self.context + (stride is None)] for start in starts]
        rows = np.full((len(windows), max(map(len, windows))), _IGNORE, np.int64)
        for row, window in zip(rows, windows, strict=True):
            row[: len(window)] = window
        tokens, targets = rows[:, :-1].clip(min=0), rows[:, 1:]
        if stride is not None:
            targets[np.array(starts) > 0, : max(0, self.context - stride - 1)] = _IGNORE
        return Batch({"tokens": tokens, "targets": targets}, count=int(np.count_nonzero(targets != _IGNORE)))

    def _shifted(self, draw: Draw) -> Sequence[int]:
        """Every epoch cuts at another offset, so that a token is not always seen in the same context."""
        per_epoch, valid_starts = self.count(training=True), len(self.tokens) - self.context
        offsets = (derive_seed(draw.seed, "offset", position // per_epoch) for position in draw.positions)
        return [
            (index * self.context + offset % self.context) % valid_starts
            for index, offset in zip(draw.ids, offsets, strict=True)
        ]

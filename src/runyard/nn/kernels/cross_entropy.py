# Triton reads annotations as its own types, so tensors carry none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Cross-entropy and its gradient in one kernel, which reads 16-bit logits twice and writes them once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192  # eight logits for each thread
_LOG2_E = tl.constexpr(1.4426950408889634)  # sums are kept to base 2, which the hardware computes in
_LOWEST = tl.constexpr(-1e30)  # finite, so that a thread that has only padding gets no NaN


def score(
    logits: Tensor, targets: Tensor, vocabulary: int, smoothing: float, ignore: int, *, with_gradients: bool
) -> Tensor:
    """The loss of each row of contiguous `logits`, whose columns past `vocabulary` are padding."""
    rows, columns = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = min(_BLOCK, triton.next_power_of_2(columns))
    constants = (columns, vocabulary, smoothing, ignore, with_gradients, block)
    _score_row[(rows,)](logits, targets.contiguous(), losses, *constants, num_warps=max(1, block // 256))
    return losses


@triton.jit
def _score_row(
    logits,
    targets,
    losses,
    COLUMNS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SMOOTHING: tl.constexpr,
    IGNORE: tl.constexpr,
    WITH_GRADIENTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * COLUMNS
    target = tl.load(targets + row)
    # A target outside the vocabulary makes the loss NaN, which stops the run.
    picked = tl.load(logits + target, (target >= 0) & (target < VOCABULARY), float("nan")).to(tl.float32)
    # Each thread keeps a maximum and a sum of its own, so that threads meet only once a row.
    at = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    highest = tl.full([BLOCK // 8], _LOWEST, tl.float32)
    mass, total = tl.zeros([BLOCK // 8], tl.float32), tl.zeros([BLOCK // 8], tl.float32)
    for start in tl.static_range(0, COLUMNS, BLOCK):
        x = _block(logits, start, at, COLUMNS, VOCABULARY, BLOCK)
        if SMOOTHING > 0:
            total += tl.sum(tl.where(start + at < VOCABULARY, x, 0.0), 1)
        higher = tl.maximum(highest, tl.max(x, 1) * _LOG2_E)
        mass = mass * tl.exp2(highest - higher) + tl.sum(tl.exp2(x * _LOG2_E - higher[:, None]), 1)
        highest = higher
    top = tl.max(highest)
    normalizer = top + tl.log2(tl.sum(mass * tl.exp2(highest - top)))
    loss = normalizer / _LOG2_E - (1 - SMOOTHING) * picked
    if SMOOTHING > 0:
        loss -= SMOOTHING / VOCABULARY * tl.sum(total)
    tl.store(losses + row, tl.where(target == IGNORE, 0.0, loss))
    if WITH_GRADIENTS:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        normalizer = tl.where(target == IGNORE, float("inf"), normalizer)
        # Backwards, since the last blocks are the likeliest to be in the cache still.
        for start in tl.static_range((COLUMNS - 1) // BLOCK * BLOCK, -1, -BLOCK):
            x = _block(logits, start, at, COLUMNS, VOCABULARY, BLOCK)
            gradient = tl.exp2(x * _LOG2_E - normalizer)
            gradient -= tl.where(start + at == target.to(tl.int32), 1.0 - SMOOTHING, 0.0)
            if SMOOTHING > 0:
                gradient -= tl.where(
                    (start + at < VOCABULARY) & (target != IGNORE), SMOOTHING / VOCABULARY, 0.0
                )
            tl.store(logits + start + at, gradient, start + at < COLUMNS)


@triton.jit
def _block(
    logits, START: tl.constexpr, at, COLUMNS: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    """In float32, with minus infinity for padding."""
    x = tl.load(logits + START + at, START + at < COLUMNS).to(tl.float32)
    if START + BLOCK > VOCABULARY:
        x = tl.where(START + at < VOCABULARY, x, -float("inf"))
    return x

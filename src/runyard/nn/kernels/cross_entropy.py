# Triton reads annotations as its own types, so tensors carry none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Cross-entropy and its gradient in one kernel, which reads 16-bit logits twice and writes them once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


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
    highest, mass, total = -float("inf"), 0.0, 0.0
    for start in range(0, COLUMNS, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at, at < COLUMNS).to(tl.float32)
        if SMOOTHING > 0:
            total += tl.sum(tl.where(at < VOCABULARY, x, 0.0))
        x = tl.where(at < VOCABULARY, x, -float("inf"))
        higher = tl.maximum(highest, tl.max(x))
        mass = mass * tl.exp(highest - higher) + tl.sum(tl.exp(x - higher))
        highest = higher
    normalizer = highest + tl.log(mass)
    loss = normalizer - (1 - SMOOTHING) * picked - SMOOTHING / VOCABULARY * total
    tl.store(losses + row, tl.where(target == IGNORE, 0.0, loss))
    if WITH_GRADIENTS:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        for start in range(0, COLUMNS, BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = tl.load(logits + at, at < COLUMNS).to(tl.float32)
            wanted = tl.where(at == target.to(tl.int32), 1.0 - SMOOTHING, 0.0) + SMOOTHING / VOCABULARY
            gradient = tl.where((at < VOCABULARY) & (target != IGNORE), tl.exp(x - normalizer) - wanted, 0.0)
            tl.store(logits + at, gradient, at < COLUMNS)

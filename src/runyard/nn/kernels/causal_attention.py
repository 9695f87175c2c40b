# Triton reads annotations as its own types, so tensors carry none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Causal attention by the method of FlashAttention-2 (Dao, 2023), with no atomic sums, so it is repeatable.

It reads queries, keys and values where their projection left them, and writes their gradients side by side
too, so nothing is copied. B batch, T tokens, H heads, E head size.

PyTorch's fastest attention is not repeatable, and its repeatable one is slower than this.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each program keeps OWN rows and walks over the others, STEP at a time.
_FORWARD = {"OWN": 64, "STEP": 64, "num_warps": 4, "num_stages": 3}
_FOR_QUERIES = {"OWN": 64, "STEP": 32, "num_warps": 4, "num_stages": 3}
_FOR_KEYS = {"OWN": 64, "STEP": 32, "num_warps": 4, "num_stages": 4}
_LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept to base 2, which the hardware computes in


@torch.library.custom_op("runyard::causal_attention", mutates_args=())
def causal_attention(qkv: Tensor) -> tuple[Tensor, Tensor]:
    """From (B, T, 3, H, E) to the result, (B, T, H, E), and each row's normalizer. 64 must divide T."""
    mixed, normalizers = _results_for(qkv)
    _launch(_forward, _FORWARD, qkv.contiguous(), mixed, normalizers)
    return mixed, normalizers


@torch.library.custom_op("runyard::causal_attention_backward", mutates_args=())
def _gradient(qkv: Tensor, mixed: Tensor, normalizers: Tensor, incoming: Tensor) -> Tensor:
    gradient, offsets = qkv.new_empty(qkv.shape), torch.empty_like(normalizers)
    shared = (qkv.contiguous(), incoming.contiguous(), normalizers, offsets, gradient)
    _launch(_backward_for_queries, _FOR_QUERIES, *shared, mixed)  # fills `offsets`
    _launch(_backward_for_keys, _FOR_KEYS, *shared)
    return gradient


def _results_for(qkv: Tensor) -> tuple[Tensor, Tensor]:
    batch, length, _, heads, size = qkv.shape
    return qkv.new_empty(batch, length, heads, size), qkv.new_empty(batch, heads, length, dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(output[1])


causal_attention.register_fake(_results_for)
_gradient.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape))
causal_attention.register_autograd(
    lambda ctx, incoming, _: _gradient(*ctx.saved_tensors, incoming), setup_context=_remember
)


def _launch(kernel: Any, tiles: dict[str, int], qkv: Tensor, *others: Tensor) -> None:
    batch, length, _, heads, size = qkv.shape
    programs = batch * heads * length // tiles["OWN"]
    kernel[(programs,)](qkv, *others, length, heads, size, size**-0.5, **tiles)


@triton.jit
def _place(T, H: tl.constexpr, E: tl.constexpr, OWN: tl.constexpr, LAST_FIRST: tl.constexpr):
    """This program's first row, and where its head starts in `qkv`, in a result and in the normalizers."""
    tiles = T // OWN
    tile, head = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    if LAST_FIRST:  # the longest work starts first
        tile = tiles - 1 - tile
    sequence, within = head // H * T * (H * E), head % H * E
    return tile * OWN, 3 * sequence + within, sequence + within, head * T


@triton.jit
def _tile(head, first, ROWS: tl.constexpr, STRIDE: tl.constexpr, E: tl.constexpr):
    return head + first * STRIDE + (tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, E)[None, :])


@triton.jit
def _forward(
    qkv,
    mixed,
    normalizers,
    T,
    H: tl.constexpr,
    E: tl.constexpr,
    SCALE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
):
    first, in_qkv, in_result, in_rows = _place(T, H, E, OWN, True)
    qkv += in_qkv
    rows = first + tl.arange(0, OWN)
    queries = tl.load(_tile(qkv, first, OWN, 3 * H * E, E))
    highest = tl.full([OWN], -float("inf"), tl.float32)
    mass, total = tl.zeros([OWN], tl.float32), tl.zeros([OWN, E], tl.float32)
    for on_diagonal in tl.static_range(2):
        for start in range(first * on_diagonal, first + OWN * on_diagonal, STEP):
            keys = tl.load(_tile(qkv + H * E, start, STEP, 3 * H * E, E))
            scores = tl.dot(queries, tl.trans(keys))
            if on_diagonal:
                scores = tl.where(rows[:, None] >= start + tl.arange(0, STEP)[None, :], scores, -float("inf"))
            higher = tl.maximum(highest, tl.max(scores, 1) * (SCALE * _LOG2_E))
            shares = tl.exp2(scores * (SCALE * _LOG2_E) - higher[:, None])
            kept = tl.exp2(highest - higher)
            mass, highest = mass * kept + tl.sum(shares, 1), higher
            values = tl.load(_tile(qkv + 2 * H * E, start, STEP, 3 * H * E, E))
            total = tl.dot(shares.to(values.dtype), values, total * kept[:, None])
    tl.store(_tile(mixed + in_result, first, OWN, H * E, E), total / mass[:, None])
    tl.store(normalizers + in_rows + rows, highest + tl.log2(mass))


@triton.jit
def _backward_for_queries(
    qkv,
    incoming,
    normalizers,
    offsets,
    gradient,
    mixed,
    T,
    H: tl.constexpr,
    E: tl.constexpr,
    SCALE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
):
    first, in_qkv, in_result, in_rows = _place(T, H, E, OWN, True)
    qkv += in_qkv
    rows = first + tl.arange(0, OWN)
    queries = tl.load(_tile(qkv, first, OWN, 3 * H * E, E))
    from_above = tl.load(_tile(incoming + in_result, first, OWN, H * E, E))
    result = tl.load(_tile(mixed + in_result, first, OWN, H * E, E))
    offset = tl.sum(from_above.to(tl.float32) * result.to(tl.float32), 1)  # of softmax's gradient
    tl.store(offsets + in_rows + rows, offset)
    normalizer = tl.load(normalizers + in_rows + rows)
    total = tl.zeros([OWN, E], tl.float32)
    for on_diagonal in tl.static_range(2):
        for start in range(first * on_diagonal, first + OWN * on_diagonal, STEP):
            keys = tl.load(_tile(qkv + H * E, start, STEP, 3 * H * E, E))
            values = tl.load(_tile(qkv + 2 * H * E, start, STEP, 3 * H * E, E))
            shares = tl.exp2(tl.dot(queries, tl.trans(keys)) * (SCALE * _LOG2_E) - normalizer[:, None])
            if on_diagonal:
                shares = tl.where(rows[:, None] >= start + tl.arange(0, STEP)[None, :], shares, 0.0)
            for_scores = shares * (tl.dot(from_above, tl.trans(values)) - offset[:, None])
            total = tl.dot(for_scores.to(keys.dtype), keys, total)
    tl.store(_tile(gradient + in_qkv, first, OWN, 3 * H * E, E), total * SCALE)


@triton.jit
def _backward_for_keys(
    qkv,
    incoming,
    normalizers,
    offsets,
    gradient,
    T,
    H: tl.constexpr,
    E: tl.constexpr,
    SCALE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
):
    """And for values. Its scores have a row for each key."""
    first, in_qkv, in_result, in_rows = _place(T, H, E, OWN, False)
    qkv += in_qkv
    rows = first + tl.arange(0, OWN)
    keys = tl.load(_tile(qkv + H * E, first, OWN, 3 * H * E, E))
    values = tl.load(_tile(qkv + 2 * H * E, first, OWN, 3 * H * E, E))
    for_keys, for_values = tl.zeros([OWN, E], tl.float32), tl.zeros([OWN, E], tl.float32)
    for past_diagonal in tl.static_range(2):
        for start in range(first + OWN * past_diagonal, T if past_diagonal else first + OWN, STEP):
            columns = start + tl.arange(0, STEP)
            queries = tl.load(_tile(qkv, start, STEP, 3 * H * E, E))
            from_above = tl.load(_tile(incoming + in_result, start, STEP, H * E, E))
            normalizer = tl.load(normalizers + in_rows + columns)
            offset = tl.load(offsets + in_rows + columns)
            shares = tl.exp2(tl.dot(keys, tl.trans(queries)) * (SCALE * _LOG2_E) - normalizer[None, :])
            if not past_diagonal:
                shares = tl.where(rows[:, None] <= columns[None, :], shares, 0.0)
            for_scores = shares * (tl.dot(values, tl.trans(from_above)) - offset[None, :])
            for_values = tl.dot(shares.to(values.dtype), from_above, for_values)
            for_keys = tl.dot(for_scores.to(keys.dtype), queries, for_keys)
    tl.store(_tile(gradient + in_qkv + H * E, first, OWN, 3 * H * E, E), for_keys * SCALE)
    tl.store(_tile(gradient + in_qkv + 2 * H * E, first, OWN, 3 * H * E, E), for_values)

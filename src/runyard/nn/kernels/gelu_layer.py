# Triton reads annotations as its own types, so tensors carry none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A feed-forward layer whose GELU happens inside the matrix products next to it.

Its wide activations are the largest tensors of a block, and then cross the GPU's memory half as often.
N tokens, D width, W the inner width.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_FORWARD = {"ROWS": 128, "COLUMNS": 128, "STEP": 64, "num_warps": 4, "num_stages": 3}
_BACKWARD = {"ROWS": 128, "COLUMNS": 128, "STEP": 64, "num_warps": 4, "num_stages": 3}


def gelu_layer(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None
) -> Tensor:
    """For (..., D) and two linear layers' weights, all 16-bit. 8 must divide D and W."""
    result = _GeluLayer.apply(x.flatten(0, -2), up, up_bias, down).view(x.shape)
    return result if down_bias is None else result + down_bias


class _GeluLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, bias: Tensor | None, down: Tensor) -> Tensor:
        active, slopes = _widen(x, up, bias)
        ctx.save_for_backward(x, up, down, active, slopes)
        ctx.has_bias = bias is not None
        return F.linear(active, down)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        x, up, down, active, slopes = ctx.saved_tensors
        wide, sums = _widen_gradient(incoming, down, slopes, ctx.has_bias)
        return wide @ up, wide.T @ x, sums.sum(0).to(x.dtype) if ctx.has_bias else None, incoming.T @ active


@torch.library.custom_op("runyard::gelu_widen", mutates_args=())
def _widen(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The activations and GELU's slope at each, both (N, W)."""
    active, slopes = _wide_pair(x, weight, bias)
    rows, columns, step = (_FORWARD[name] for name in ("ROWS", "COLUMNS", "STEP"))
    tiles = (
        _tiled(x, rows, step),
        _tiled(weight, columns, step),
        _tiled(active, rows, columns),
        _tiled(slopes, rows, columns),
    )
    _forward[_grid(active, _FORWARD)](*tiles, bias, x.shape[1], len(weight), **_FORWARD)
    return active, slopes


@torch.library.custom_op("runyard::gelu_widen_gradient", mutates_args=())
def _widen_gradient(
    incoming: Tensor, weight: Tensor, slopes: Tensor, with_sums: bool
) -> tuple[Tensor, Tensor]:
    """The gradient before GELU, (N, W), and for the bias its sums over each tile's rows."""
    wide, sums = _gradient_pair(incoming, weight, slopes, with_sums)
    rows, columns, step = (_BACKWARD[name] for name in ("ROWS", "COLUMNS", "STEP"))
    tiles = (
        _tiled(incoming, rows, step),
        _tiled(weight, step, columns),
        _tiled(slopes, rows, columns),
        _tiled(wide, rows, columns),
    )
    _backward[_grid(wide, _BACKWARD)](*tiles, sums if with_sums else None, *weight.shape, **_BACKWARD)
    return wide, sums


@_widen.register_fake
def _wide_pair(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    shape = (x.shape[0], weight.shape[0])
    return x.new_empty(shape), x.new_empty(shape)


@_widen_gradient.register_fake
def _gradient_pair(
    incoming: Tensor, weight: Tensor, slopes: Tensor, with_sums: bool
) -> tuple[Tensor, Tensor]:
    tiles = (slopes.shape[0] + _BACKWARD["ROWS"] - 1) // _BACKWARD["ROWS"]
    return slopes.new_empty(slopes.shape), slopes.new_empty(tiles, slopes.shape[1], dtype=torch.float32)


def _tiled(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For Hopper's copy engine, which reads zeros past the edges and writes nothing there."""
    return TensorDescriptor.from_tensor(matrix.contiguous(), [rows, columns])


def _grid(wide: Tensor, tiles: dict[str, int]) -> tuple[int]:
    return (triton.cdiv(wide.shape[0], tiles["ROWS"]) * triton.cdiv(wide.shape[1], tiles["COLUMNS"]),)


@triton.jit
def _forward(
    x,
    weight,
    active,
    slopes,
    bias,
    D: tl.constexpr,
    W: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    across = tl.cdiv(W, COLUMNS)
    row, column = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    z = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, D, STEP):
        z = tl.dot(x.load([row, start]), weight.load([column, start]).T, z)
    if bias is not None:
        columns = column + tl.arange(0, COLUMNS)
        z += tl.load(bias + columns, columns < W, 0.0).to(tl.float32)[None, :]
    square = z * z
    inner = z * (0.7978845608 + 0.0356774081 * square)  # sqrt(2 / pi) * (z + 0.044715 z^3)
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    gate = 0.5 + 0.5 * tanh
    value = z * gate
    active.store([row, column], value.to(active.dtype))
    slope = gate + (value - value * tanh) * (0.7978845608 + 3 * 0.0356774081 * square)
    slopes.store([row, column], slope.to(slopes.dtype))


@triton.jit
def _backward(
    incoming,
    weight,
    slopes,
    wide,
    sums,
    D: tl.constexpr,
    W: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    across = tl.cdiv(W, COLUMNS)
    row, column = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    gradient = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, D, STEP):
        gradient = tl.dot(incoming.load([row, start]), weight.load([start, column]), gradient)
    gradient *= slopes.load([row, column]).to(tl.float32)
    wide.store([row, column], gradient.to(wide.dtype))
    if sums is not None:
        columns = column + tl.arange(0, COLUMNS)
        tl.store(sums + row // ROWS * W + columns, tl.sum(gradient, 0), columns < W)

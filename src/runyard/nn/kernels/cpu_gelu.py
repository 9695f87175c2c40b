"""GPT-2's GELU and the linear layer after it as one, for training on a CPU in float32.

PyTorch's kernel spends most of its time in tanh. The same function is x·sigmoid(x·(A + B·x²)), which takes
little over half as long. Its result is found again in the backward pass, and so a block keeps a quarter less.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A
_BLOCK = 2**18  # elements at a time: few enough to stay in the processor's cache


def suits(x: Tensor) -> bool:
    return (
        x.is_cpu
        and x.requires_grad
        and x.dtype == torch.float32
        and x.numel() >= _BLOCK
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    )


def gelu_then_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _GeluThenLinear.apply(x.flatten(0, -2).contiguous(), weight, bias).unflatten(0, x.shape[:-1])


class _GeluThenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        activated, a = torch.empty_like(x), x.new_tensor(_A)
        for inputs, outputs in zip(_blocks(x), _blocks(activated), strict=True):
            torch.addcmul(a, inputs, inputs, value=_B, out=outputs).mul_(inputs).sigmoid_().mul_(inputs)
        return F.linear(activated, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        activated, x_gradient, a = torch.empty_like(x), gradient @ weight, x.new_tensor(_A)
        for inputs, outputs, passed in zip(*map(_blocks, (x, activated, x_gradient)), strict=True):
            factor = torch.addcmul(a, inputs, inputs, value=_B)
            gate = torch.mul(factor, inputs).sigmoid_()
            torch.mul(gate, inputs, out=outputs)
            # The slope is gate + (1 - gate)·output·(A + 3B·x²).
            passed.mul_(
                factor.addcmul_(inputs, inputs, value=2 * _B).mul_(outputs).lerp_(a.new_ones(()), gate)
            )
        _, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            x_gradient,
            gradient.T @ activated if wants_weight else None,
            gradient.sum(0) if wants_bias else None,
        )


def _blocks(x: Tensor) -> tuple[Tensor, ...]:
    return x.view(-1).split(_BLOCK)

"""The feed-forward layer's activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runyard.nn.architecture import Activation


def activate(kind: Activation, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh") if kind == "gelu" else _SquaredReLU.apply(x)


class _SquaredReLU(torch.autograd.Function):
    """Autograd's own backward pass goes over the largest tensor of a block five times; this one, twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        product = gradient * positive
        return product.add_(product)

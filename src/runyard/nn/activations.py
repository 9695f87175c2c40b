"""The feed-forward layer's activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runyard.nn.architecture import BlockActivation


def activate(kind: BlockActivation, x: Tensor) -> Tensor:
    match kind:
        case "gelu":
            return F.gelu(x, approximate="tanh")
        case "exact_gelu":
            return F.gelu(x)
        case "geglu":  # Shazeer (2020); the result is half as wide
            values, gates = x.chunk(2, -1)
            return values * F.gelu(gates)
        case "relu":
            return x.relu()
        case "relu2":
            return _SquaredReLU.apply(x)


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

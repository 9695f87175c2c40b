"""Layer norm and RMS norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn.architecture import Norm

EPSILON = 1e-5


def rms_normalize(x: Tensor) -> Tensor:
    """`x` divided by the root mean square of its last dimension."""
    return _RMSNormalize.apply(x) if x.is_cpu else F.rms_norm(x, x.shape[-1:], eps=EPSILON)


class _RMSNormalize(torch.autograd.Function):
    """PyTorch has no fused kernel for the CPU, and its stand-in makes a dozen passes in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        scale = (x * x).sum(-1, keepdim=True).div_(x.shape[-1]).add_(EPSILON).rsqrt_()
        normalized = x * scale
        ctx.save_for_backward(normalized, scale)
        return normalized

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        normalized, scale = ctx.saved_tensors
        along = (gradient * normalized).sum(-1, keepdim=True).div_(-normalized.shape[-1])
        return (normalized * along).add_(gradient).mul_(scale)


class RMSNorm(nn.Module):
    """Has no gain, which the linear layer that follows it would absorb."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_normalize(x)


def make_norm(kind: Norm, width: int, bias: bool, epsilon: float = EPSILON) -> nn.Module:
    return nn.LayerNorm(width, epsilon, bias=bias) if kind == "layer" else RMSNorm()

"""Layer norm and RMS norm."""

import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn.architecture import Norm

EPSILON = 1e-5


def rms_normalize(x: Tensor) -> Tensor:
    """`x` divided by the root mean square of its last dimension."""
    return F.rms_norm(x, x.shape[-1:], eps=EPSILON)


class RMSNorm(nn.Module):
    """Has no gain, which the linear layer that follows it would absorb."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_normalize(x)


def make_norm(kind: Norm, width: int, bias: bool) -> nn.Module:
    return nn.LayerNorm(width, EPSILON, bias=bias) if kind == "layer" else RMSNorm()

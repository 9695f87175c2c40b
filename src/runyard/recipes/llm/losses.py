"""Each target's cross-entropy with its gradient, a few rows at a time, so that all logits are never held.

N targets, D width, V vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from runyard.nn.loss import token_cross_entropies

_CPU_LOGITS, _GPU_LOGITS = 2**24, 2**28


def token_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """(N,) in float32, from (N, D) and (V, D)."""
    if not torch.is_grad_enabled():
        return token_cross_entropies(hidden, weight, targets, bias)
    chunks = -(-len(hidden) * len(weight) // (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS))
    parts = zip(hidden.chunk(chunks), targets.chunk(chunks), strict=True)
    if weight.requires_grad:
        return torch.cat([checkpoint(_losses, *part, weight, bias, use_reentrant=False) for part in parts])
    return torch.cat([_UnderFrozenHead.apply(*part, weight, bias) for part in parts])


def _losses(hidden: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight, bias).float(), targets, reduction="none")


class _UnderFrozenHead(torch.autograd.Function):
    """A row's gradient is known up to a factor while its logits are at hand, so they are computed once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = F.linear(hidden, weight, bias).float()
        log_probabilities = torch.log_softmax(logits, -1, out=logits)
        picked = log_probabilities.gather(1, targets[:, None])
        ctx.save_for_backward(log_probabilities.exp_().scatter_(1, targets[:, None], picked.expm1()) @ weight)
        return -picked[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * gradient[:, None], None, None, None

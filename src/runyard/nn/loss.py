"""The output layer and cross-entropy in one, a few rows at a time, so that all logits are never held.

N tokens, D width, V vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100
"""A target that is not scored."""

_CPU_CHUNK = 2**25  # logits at a time: enough rows for an efficient product
_GPU_CHUNK = 2**28
_CPU_BLOCK = 2**19  # logits in float32 at a time: few enough to stay in the processor's cache
_ALIGNMENT = 64


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The float32 sum of the cross-entropies of `hidden @ weight.T`, (..., D) by (V, D)."""
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _LinearCrossEntropy.apply(hidden, weight, targets)
    return _loss_and_gradients(hidden, weight, targets, with_gradients=False)[0]


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so its gradients can be found while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        loss, ctx.gradients = _loss_and_gradients(hidden, weight, targets, with_gradients=True)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # scaled in place, so good for one pass only
        return *(gradient.mul_(scale) for gradient in gradients), None


def _loss_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, with_gradients: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    vocabulary = len(weight)
    weight = _conditioned(weight)
    rows = max(1, (_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // vocabulary)
    chunks = -(-len(hidden) // rows)
    loss = hidden.new_zeros((), dtype=torch.float32)
    hidden_gradients, weight_gradient = [], None
    for states, wanted in zip(hidden.chunk(chunks), targets.chunk(chunks), strict=True):
        logits = states @ weight.T
        logits[:, vocabulary:] = -torch.inf
        block = max(1, _CPU_BLOCK // vocabulary) if hidden.is_cpu else rows
        for part, part_wanted in zip(logits.split(block), wanted.split(block), strict=True):
            loss += _score(part, part_wanted, with_gradients)
        if with_gradients:
            hidden_gradients.append(logits @ weight)
            if weight_gradient is None:
                weight_gradient = logits.T @ states
            else:
                weight_gradient.addmm_(logits.T, states)
    if weight_gradient is None:
        return loss, ()
    return loss, (torch.cat(hidden_gradients), weight_gradient[:vocabulary])


def _conditioned(weight: Tensor) -> Tensor:
    """A matrix that gives the same probabilities, sooner and with less rounding.

    Its rows are padded to an aligned number, which keeps padding out of the model and its checkpoints.
    They are also centred: GPT-2's logits lie near -100, where bf16 counts in halves.
    """
    vocabulary, padding = len(weight), -len(weight) % _ALIGNMENT
    result = weight.new_empty(vocabulary + (padding if padding < vocabulary / 8 else 0), weight.shape[1])
    result[vocabulary:] = 0
    result[:vocabulary].copy_(weight).sub_(weight[:: 1 + vocabulary // 256].mean(0))
    return result


def _score(logits: Tensor, targets: Tensor, with_gradients: bool) -> Tensor:
    """The summed loss of these rows. With gradients, `logits` is overwritten by its own."""
    scored = (targets != IGNORE)[:, None]
    index = targets.clamp(min=0)[:, None]
    log_probabilities = F.log_softmax(logits, -1, dtype=torch.float32)
    picked = log_probabilities.gather(1, index)
    if with_gradients:
        gradient = log_probabilities.exp_().scatter_(1, index, picked.expm1())
        logits.copy_(gradient if logits.is_cpu and scored.all() else gradient.mul_(scored))
    return -torch.where(scored, picked, 0.0).sum()

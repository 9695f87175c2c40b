"""The output layer and cross-entropy in one, a few rows at a time, so that all logits are never held.

N tokens, D width, V vocabulary.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runyard.nn import kernels

IGNORE = -100
"""A target that is not scored."""

_CPU_CHUNK = 2**24  # logits at a time: enough rows for an efficient product
_GPU_CHUNK = 2**28
_KERNEL_CHUNK = 2**30  # the kernel needs no float32 copy
_CPU_BLOCK = 2**19  # logits in float32 at a time: few enough to stay in the processor's cache
_ALIGNMENT = 64
_HALF_ROWS = 128


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, smoothing: float = 0.0
) -> Tensor:
    """The float32 sum of the cross-entropies of `hidden @ weight.T + bias`, (..., D) by (V, D).

    `smoothing` is the share of each target that is spread evenly over the vocabulary.
    """
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if hidden.device.type == "xla":
        return _in_one_piece(hidden, weight, targets, bias, smoothing)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (hidden, weight, bias)):
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, smoothing)
    return token_cross_entropies(hidden, weight, targets, bias, smoothing).sum()


@torch.no_grad()
def token_cross_entropies(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, smoothing: float = 0.0
) -> Tensor:
    """(N,) in float32, with 0 for an ignored target. It has no gradient."""
    hidden = _autocast(hidden.flatten(0, -2))
    chunks = _logits(hidden, _conditioned(weight, hidden.dtype), bias, targets.flatten(), len(weight))
    return torch.cat(
        [_score(logits, wanted, len(weight), smoothing, with_gradients=False) for _, logits, wanted in chunks]
    )


def _in_one_piece(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, smoothing: float
) -> Tensor:
    """XLA's devices each hold some of the rows, and chunks would cut across them."""
    logits = F.linear(hidden, weight - weight.detach().mean(0), bias)  # centred, as in `_conditioned`
    return F.cross_entropy(
        logits.float(), targets, ignore_index=IGNORE, reduction="sum", label_smoothing=smoothing
    )


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so its gradients can be found while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float
    ) -> Tensor:
        hidden = _autocast(hidden)
        vocabulary, weight = len(weight), _conditioned(weight, hidden.dtype)
        # A sum over many tokens can overflow float16, and no loss scale would mend that.
        share = 0.5 ** (len(hidden) // _HALF_ROWS).bit_length() if hidden.dtype == torch.float16 else 1.0
        losses, hidden_gradients, bias_gradients, weight_gradient = [], [], [], None
        for states, logits, wanted in _logits(hidden, weight, bias, targets, vocabulary):
            losses.append(_score(logits, wanted, vocabulary, smoothing, with_gradients=True))
            logits = logits[:, : len(weight)]
            hidden_gradients.append(logits @ weight)
            if weight_gradient is not None:
                weight_gradient.addmm_(logits.T, states, alpha=share)
            elif ctx.needs_input_grad[1]:
                weight_gradient = weight.new_empty(weight.shape).addmm_(logits.T, states, beta=0, alpha=share)
            if ctx.needs_input_grad[2]:
                bias_gradients.append(logits.sum(0)[:vocabulary])
        ctx.shares = (1.0, share, 1.0)
        ctx.gradients = (
            torch.cat(hidden_gradients),
            # Not a slice: autograd adds a tied table's other gradient in place only if this one is no view.
            None if weight_gradient is None else weight_gradient.resize_(vocabulary, weight.shape[1]),
            torch.stack(bias_gradients).sum(0) if bias_gradients else None,
        )
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # scaled in place, so good for one pass only
        scaled = (
            None if gradient is None else gradient.mul_(scale if share == 1 else scale / share)
            for gradient, share in zip(gradients, ctx.shares, strict=True)
        )
        return *scaled, None, None


def _autocast(x: Tensor) -> Tensor:
    """Autocast itself leaves the products that write in place alone."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _has_kernel(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float64 and "cross_entropy" in kernels.loaded


def _logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, vocabulary: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each chunk's states, logits and targets. The next chunk overwrites the logits."""
    at_once = _CPU_CHUNK if hidden.is_cpu else _KERNEL_CHUNK if _has_kernel(hidden) else _GPU_CHUNK
    rows = max(1, at_once // vocabulary)
    chunks = max(1, -(-len(hidden) // rows))
    padded_bias = None if bias is None else F.pad(bias.to(weight.dtype), (0, len(weight) - vocabulary))
    # A product is a quarter slower if the rows that it writes are not aligned.
    room = hidden.new_empty(-(-len(hidden) // chunks), len(weight) + _padding(weight))
    for states, wanted in zip(hidden.chunk(chunks), targets.chunk(chunks), strict=True):
        logits = room[: len(states)]
        product = logits[:, : len(weight)]
        if padded_bias is None:
            product.addmm_(states, weight.T, beta=0)
        else:
            product.copy_(padded_bias).addmm_(states, weight.T)
        logits[:, vocabulary:] = -torch.inf
        yield states, logits, wanted


def _conditioned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A matrix that gives the same probabilities, sooner and with less rounding.

    Its rows are padded to an aligned number, which keeps padding out of the model and its checkpoints.
    They are also centred: GPT-2's logits lie near -100, where bf16 counts in halves.
    """
    if weight.is_cpu and dtype.itemsize > 2:  # neither helps, and the copy is large
        return weight.to(dtype)
    vocabulary = len(weight)
    result = weight.new_empty(vocabulary + _padding(weight), weight.shape[1], dtype=dtype)
    result[vocabulary:] = 0
    torch.sub(weight, weight[:: 1 + vocabulary // 256].mean(0), out=result[:vocabulary])
    return result


def _padding(weight: Tensor) -> int:
    """The rows that it lacks to an aligned number, or none if they would cost more than they save."""
    padding = -len(weight) % _ALIGNMENT
    return 0 if weight.is_cpu and padding >= len(weight) / 8 else padding


def _score(
    logits: Tensor, targets: Tensor, vocabulary: int, smoothing: float, *, with_gradients: bool
) -> Tensor:
    """The loss of each row. `logits` is overwritten: with gradients, by its own."""
    if _has_kernel(logits):
        score = kernels.loaded["cross_entropy"]
        return score(logits, targets, vocabulary, smoothing, IGNORE, with_gradients=with_gradients)
    block = max(1, _CPU_BLOCK // vocabulary if logits.is_cpu else len(logits))
    losses = []
    for part, wanted in zip(logits.split(block), targets.split(block), strict=True):
        scored = (wanted != IGNORE)[:, None]
        index = wanted.clamp(min=0)[:, None]
        if part.is_cpu and part.dtype == torch.float32:
            log_probabilities = torch.log_softmax(part, -1, out=part)
        else:
            log_probabilities = F.log_softmax(part, -1, dtype=torch.float32)
        likelihood = picked = log_probabilities.gather(1, index)
        if smoothing:
            likelihood = picked.lerp(log_probabilities[:, :vocabulary].mean(-1, keepdim=True), smoothing)
        if with_gradients:
            gradient = log_probabilities.exp_().scatter_(1, index, picked.expm1() + smoothing)
            if smoothing:
                gradient[:, :vocabulary] -= smoothing / vocabulary
            part.copy_(gradient if part.is_cpu and scored.all() else gradient.mul_(scored))
        losses.append(torch.where(scored, -likelihood, 0.0))
    return torch.cat(losses).flatten()

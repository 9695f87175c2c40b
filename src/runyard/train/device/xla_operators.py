"""Replaces the operators that XLA cannot divide by rows, and would run on the whole batch on every device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Those of MurmurHash3's last step and the golden ratio's, as signed 32-bit numbers.
_MIXERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)
_STRIDE = 0x9E3779B9 - 2**32


@functools.cache
def replace_operators() -> torch.library.Library:
    """For XLA's tensors only. The replacements last as long as the result."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("layer_norm", _layer_norm, "AutogradXLA")
    library.impl("batch_norm", _batch_norm, "AutogradXLA")
    library.impl("dropout", _dropout, "AutogradXLA")
    return library


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor:
    """torch_xla's is a batch norm with a channel for each token."""
    return _normalized(x, *_statistics(x, range(-len(shape), 0)), weight, bias, epsilon)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_variance: Any,
    is_training: bool,
    momentum: float,
    epsilon: float,
    _cudnn: bool,
) -> Tensor:
    """torch_xla's also keeps a biased running variance, and so evaluates otherwise than PyTorch."""
    x = x.movedim(1, -1)
    mean, variance = _statistics(x, range(x.ndim - 1)) if is_training else (running_mean, running_variance)
    if is_training and running_mean is not None:
        samples = x.numel() // x.shape[-1]
        unbiased = variance * (samples / (samples - 1))
        for running, new in ((running_mean, mean), (running_variance, unbiased)):
            running.copy_(running + (new.detach().flatten() - running) * momentum)
    return _normalized(x, mean, variance, weight, bias, epsilon).movedim(-1, 1)


def _statistics(x: Tensor, dimensions: range) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(tuple(dimensions), keepdim=True)
    centred = wide - mean
    return mean, (centred * centred).mean(tuple(dimensions), keepdim=True)


def _normalized(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    result = (x - mean) * (variance + epsilon).rsqrt()
    if weight is not None:
        result = result * weight
    return (result if bias is None else result + bias).to(x.dtype)


def _dropout(x: Tensor, chance: float, is_training: bool) -> Tensor:
    """XLA draws random numbers in one sequence. Here each is a hash of one such draw and of its own index."""
    if not is_training or chance == 0:
        return x
    bits = torch.randint(2**31 - 1, (), dtype=torch.int32, device=x.device)
    for size in x.shape:
        bits = _mixed(bits[..., None] + torch.arange(size, dtype=torch.int32, device=x.device) * _STRIDE)
    is_kept = _shifted(bits, 8) >= round(chance * 2**24)
    return x * is_kept * (1 / (1 - chance) if chance < 1 else 0)


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 16)) * _MIXERS[0]
    bits = (bits ^ _shifted(bits, 13)) * _MIXERS[1]
    return bits ^ _shifted(bits, 16)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, as if they had no sign."""
    return (bits >> places) & (2 ** (32 - places) - 1)

"""Stochastic rounding to 16 bits (Gupta et al., 2015, arXiv 1502.02551)."""

import torch
from torch import Tensor


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """One of each value's two neighbours in `dtype`, with chances that make the value their mean."""
    nearest = values.to(dtype)
    error = values - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign_(error))
    chance = error.div_(other.float().sub_(nearest))
    generator = torch.Generator(values.device).manual_seed(seed)
    return torch.where(
        torch.rand(values.shape, generator=generator, device=values.device) < chance, other, nearest
    )

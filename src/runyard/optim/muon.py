"""Muon (Jordan et al., 2024): momentum whose update is made orthogonal, for hidden weight matrices."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from runyard.optim.basic import Adam, Group

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_STACK_ELEMENTS = 2**24  # matrices of one shape are processed together, up to this size


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each matrix in a stack close to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    a, b, c = _COEFFICIENTS
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / norms.clamp(min=1e-7)).to(dtype).contiguous()
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(Adam):
    """Muon for the groups marked `hidden_matrices`, AdamW for the others.

    Updates are scaled to the size of AdamW's (Liu et al., 2025), so one rate suits both. Unlike
    `torch.optim.Muon` it iterates in `dtype`, since bf16 is many times slower on a CPU that lacks it.
    """

    def __init__(
        self,
        groups: list[Group],
        betas: tuple[float, float],
        epsilon: float,
        *,
        momentum: float = 0.95,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(groups, betas, epsilon)
        self.momentum, self.dtype = momentum, dtype

    def update(self, group: Group, gradients: dict[Tensor, Tensor]) -> None:
        if not group.get("hidden_matrices"):
            super().update(group, gradients)
            return
        by_shape = defaultdict(list)
        for weight in gradients:
            by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            stride = max(1, _STACK_ELEMENTS // shape.numel())
            for start in range(0, len(weights), stride):
                self._update_stack(group, weights[start : start + stride], gradients)

    def _update_stack(self, group: Group, weights: list[Tensor], gradients: dict[Tensor, Tensor]) -> None:
        directions = []
        for weight in weights:
            average = self.moment(weight, "momentum").lerp_(gradients[weight], 1 - self.momentum)
            directions.append(gradients[weight].lerp(average, self.momentum).flatten(1))  # Nesterov
        updates = orthogonalize(torch.stack(directions), self.dtype)
        size = group["lr"] * 0.2 * math.sqrt(max(updates.shape[1:]))
        for weight, update in zip(weights, updates, strict=True):
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape(weight.shape), alpha=-size)

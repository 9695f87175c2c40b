"""The norm of a step's gradients, over all ranks, and their clipping."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from runyard.train.parallel.placement import Placement
from runyard.train.weights.masters import Weights


class Gradients:
    def __init__(self, weights: Weights, placement: Placement, group_of: Callable[[str], str]) -> None:
        self._weights, self._placement, self._layout = weights, placement, placement.layout
        self._group_of = {name: group_of(name) for name in placement.weight_names}

    @torch.no_grad()
    def clip(self, limit: float | None, loss_scale: float = 1.0) -> Tensor:
        """Undo the loss scale, and bring each group down to a norm of `limit`. Returns the joint norm."""
        groups: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in self._weights.trained.items():
            if weight.grad is not None:
                if weight.grad.is_sparse:  # it has no norm, and replicas make it dense too
                    weight.grad = weight.grad.to_dense()
                groups[self._group_of[name]][name] = weight.grad
        if loss_scale != 1:
            for gradients in groups.values():
                torch._foreach_mul_(list(gradients.values()), 1 / loss_scale)
        norms = self._norms(groups)
        for group, gradients in groups.items():
            # Asking whether there is anything to do is free on a CPU, but would stall a GPU.
            if limit is not None and (not norms[group].is_cpu or norms[group] > limit):
                torch._foreach_mul_(list(gradients.values()), (limit / norms[group]).clamp(max=1.0))
        return next(iter(norms.values())) if len(norms) == 1 else self._norm(list(norms.values()))

    def _norms(self, groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        if not self._layout.is_divided:
            return {group: self._norm(list(gradients.values())) for group, gradients in groups.items()}
        every_group, counts = sorted(set(self._group_of.values())), self._placement.counts_here
        parts = [
            self._norm([gradient for name, gradient in groups.get(group, {}).items() if counts(name)])
            for group in every_group
        ]
        self._layout.world.all_reduce([squares := torch.stack(parts).square()])
        return dict(zip(every_group, squares.sqrt(), strict=True))

    def _norm(self, tensors: list[Tensor]) -> Tensor:
        device = self._weights.device
        return torch.nn.utils.get_total_norm(tensors, foreach=device in ("cpu", "cuda")).to(device)

"""A step's gradients between the last backward pass and the update: added up over ranks, and clipped.

DDP is not used. It exchanges the gradients of a module's own parameters, but these are 16-bit copies whose
gradients add up in float32 elsewhere. It also needs a backward pass on every rank.
"""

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
        ties = sorted({stages for stages in placement.stages_of.values() if len(stages) > 1})
        self._ties = {stages: self._layout.among_stages(stages) for stages in ties}

    def exchange(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Give each rank the whole batch's gradients. Returns the whole batch's `sums` too."""
        layout, placement, trained = self._layout, self._placement, self._weights.trained
        if layout.world.size == 1:
            return sums
        names = list(dict.fromkeys(name for own in layout.world.gather(list(sums)) for name in own))
        used = self._used()
        for name in used:  # a rank may have had no samples, or none that reach this weight
            found = trained[name].grad
            trained[name].grad = (
                trained[name].new_zeros(trained[name].shape) if found is None else found.to_dense()
            )
        gradients: dict[str, Tensor] = {name: trained[name].grad for name in used}  # type: ignore[misc]
        zero = torch.zeros((), device=self._weights.device)
        totals = torch.stack([sums.get(name, zero) for name in names])
        layout.replicas.all_reduce(
            [*(gradients[name] for name in used if not placement.is_split(name)), totals]
        )
        for stages, ranks in self._ties.items():
            ranks.all_reduce(gradients[name] for name in used if placement.stages_of[name] == stages)
        layout.stages.all_reduce([totals])
        if placement.buffer_names:  # running statistics would drift apart, and a checkpoint holds one set
            own = self._weights.stored()
            layout.replicas.broadcast(0, (own[name] for name in placement.buffer_names if name in own))
        return dict(zip(names, totals, strict=True))

    def _used(self) -> list[str]:
        """The weights here that have a gradient on any rank."""
        names, trained = self._placement.weight_names, self._weights.trained
        flags = self._layout.world.any_of(
            [name in trained and trained[name].grad is not None for name in names]
        )
        return [name for name, is_used in zip(names, flags, strict=True) if is_used and name in trained]

    @torch.no_grad()
    def clip(self, limit: float | None, loss_scale: float = 1.0) -> Tensor:
        """Undo the loss scale, and bring each group down to a norm of `limit`. Returns the joint norm."""
        groups: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in self._weights.trained.items():
            if weight.grad is not None:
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

"""SGD and Adam on PyTorch's kernels.

They have a `torch.optim.Optimizer`'s `param_groups`, `state` and `step` but do not derive from it, because
creating one imports the compiler, which takes over a second.
"""

import math
from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.adam import adam

from runyard.base.allocator import zeros_outside_the_heap

_LARGE = 2**20  # bytes

Group = dict[str, Any]
"""`params`, `lr` and `weight_decay`."""


class Optimizer(Protocol):
    """What the trainer needs. Any `torch.optim.Optimizer` has it."""

    param_groups: list[Group]
    state: defaultdict[Tensor, Any]

    def step(self) -> Any: ...


class GroupOptimizer:
    """Updates, group by group, the parameters that have a gradient."""

    def __init__(self, groups: list[Group]) -> None:
        self.param_groups = groups
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if gradients := {weight: weight.grad for weight in group["params"] if weight.grad is not None}:
                self.update(group, gradients)

    def update(self, group: Group, gradients: dict[Tensor, Tensor]) -> None:
        raise NotImplementedError

    def moment(self, weight: Tensor, name: str) -> Tensor:
        if name not in self.state[weight]:
            self.state[weight][name] = _lasting_zeros_like(weight)
        elif not weight.is_contiguous() and self.state[weight][name].stride() != weight.stride():
            # It was restored for a stand-in of the weight, and fused kernels ignore strides.
            self.state[weight][name] = torch.empty_like(weight).copy_(self.state[weight][name])
        return self.state[weight][name]


def _lasting_zeros_like(weight: Tensor) -> Tensor:
    if not (weight.is_cpu and weight.is_contiguous() and weight.nbytes >= _LARGE):
        return torch.zeros_like(weight)
    return torch.frombuffer(zeros_outside_the_heap(weight.nbytes), dtype=weight.dtype).view(weight.shape)


class SGD(GroupOptimizer):
    def __init__(self, groups: list[Group], momentum: float = 0.0) -> None:
        super().__init__(groups)
        self.momentum = momentum

    def update(self, group: Group, gradients: dict[Tensor, Tensor]) -> None:
        for weight, direction in gradients.items():
            if group["weight_decay"]:
                direction = direction.add(weight, alpha=group["weight_decay"])
            if self.momentum:
                direction = self.moment(weight, "momentum").mul_(self.momentum).add_(direction)
            weight.add_(direction, alpha=-group["lr"])


class Adam(GroupOptimizer):
    """AdamW if `decoupled`; otherwise weight decay is added to the gradient."""

    def __init__(
        self, groups: list[Group], betas: tuple[float, float], epsilon: float, *, decoupled: bool = True
    ) -> None:
        super().__init__(groups)
        self.betas, self.epsilon, self.decoupled = betas, epsilon, decoupled

    def update(self, group: Group, gradients: dict[Tensor, Tensor]) -> None:
        self._update(group, gradients, self.epsilon)

    def _update(self, group: Group, gradients: dict[Tensor, Tensor], epsilon: float) -> None:
        weights = list(gradients)
        for weight in weights:
            if "step" not in self.state[weight]:
                self.state[weight]["step"] = weight.new_zeros(())
        if weights[0].device.type == "xla":
            for weight, gradient in gradients.items():
                self._update_unfused(group, weight, gradient, epsilon)
            return
        adam(
            weights,
            list(gradients.values()),
            [self.moment(weight, "exp_avg") for weight in weights],
            [self.moment(weight, "exp_avg_sq") for weight in weights],
            [],
            [self.state[weight]["step"] for weight in weights],
            fused=True,
            decoupled_weight_decay=self.decoupled,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=epsilon,
            maximize=False,
        )

    def _update_unfused(self, group: Group, weight: Tensor, gradient: Tensor, epsilon: float) -> None:
        """PyTorch's own either reads the step count from the device, or gives NaN at a rate of 0."""
        (beta1, beta2), step = self.betas, self.state[weight]["step"].add_(1)
        if self.decoupled:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        else:
            gradient = gradient + weight * group["weight_decay"]
        first = self.moment(weight, "exp_avg").lerp_(gradient, 1 - beta1) / (1 - beta1**step)
        second = self.moment(weight, "exp_avg_sq").lerp_(gradient.square(), 1 - beta2) / (1 - beta2**step)
        weight.sub_(first / (second.sqrt() + epsilon) * group["lr"])


class TensorFlowAdam(Adam):
    """Adds epsilon before the bias correction, which is the same as adding a larger one after it."""

    def __init__(
        self, groups: list[Group], betas: tuple[float, float], epsilon: float, *, decoupled: bool = True
    ) -> None:
        super().__init__(groups, betas, epsilon, decoupled=decoupled)
        self._steps: dict[Tensor, int] = {}  # a copy of the state's counts, since reading those stalls a GPU

    def update(self, group: Group, gradients: dict[Tensor, Tensor]) -> None:
        by_step: defaultdict[int, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight, gradient in gradients.items():
            self._steps[weight] = (self._steps.get(weight) or int(self.state[weight].get("step", 0))) + 1
            by_step[self._steps[weight]][weight] = gradient
        for step, same_age in by_step.items():
            self._update(group, same_age, self.epsilon / math.sqrt(1 - self.betas[1] ** step))

"""An optimizer for the encoder and one for the decoder, as optimizer strings name them."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from runyard.optim.basic import Adam, Group, Optimizer
from runyard.recipes.umt.optimizer_strings import inverse_sqrt_rate, parse_optimizer
from runyard.recipes.umt.settings import TwoOptimizers
from runyard.train.optimizers import build_optimizer

_PYTORCH = {
    "adadelta": "Adadelta",
    "adagrad": "Adagrad",
    "adamax": "Adamax",
    "asgd": "ASGD",
    "rmsprop": "RMSprop",
    "rprop": "Rprop",
    "sgd": "SGD",
}


class Halves:
    """To the trainer, one optimizer: both halves use its groups and its state."""

    def __init__(self, config: TwoOptimizers, groups: list[Group], precision: str) -> None:
        self.param_groups = groups
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.halves: dict[str, Optimizer] = {}
        for half, text in (("encoder", config.encoder), ("decoder", config.decoder)):
            own = [group for group in groups if group["part"] == half]
            optimizer = build_optimizer(config, own, precision) if text is None else _named(text, own)
            self.state.update(optimizer.state)
            optimizer.state = self.state
            self.halves[half] = optimizer

    def step(self) -> None:
        for optimizer in self.halves.values():
            optimizer.step()


class InverseSqrtAdam(Adam):
    """Its rate follows its own count of updates, of which a step has several. A group's `lr` is the peak."""

    def __init__(self, groups: list[Group], options: dict[str, float]) -> None:
        super().__init__(groups, (options["beta1"], options["beta2"]), options["eps"], decoupled=False)
        self._warmup = (options["warmup_updates"], options["warmup_init_lr"])

    @property
    def _own_state(self) -> dict[str, Any]:
        return self.state[self.param_groups[0]["params"][0]]  # a checkpoint keeps state by parameter

    def rate(self, group: Group) -> float:
        """Of the next update."""
        return inverse_sqrt_rate(self._own_state.get("updates", 0), group["lr"], *self._warmup)

    def step(self) -> None:
        if any(weight.grad is not None for group in self.param_groups for weight in group["params"]):
            super().step()
            self._own_state["updates"] = self._own_state.get("updates", 0) + 1

    def update(self, group: Group, gradients: dict[Tensor, Tensor]) -> None:
        super().update({**group, "lr": self.rate(group)}, gradients)


def _named(text: str, groups: list[Group]) -> Optimizer:
    optimizer = parse_optimizer(text)
    options = {key: value for key, value in optimizer.options.items() if key != "lr"}
    if (decay := options.pop("weight_decay", None)) is not None:
        for group in groups:
            group["weight_decay"] = decay
    if optimizer.name == "adam":
        return Adam(groups, (options["beta1"], options["beta2"]), options["eps"], decoupled=False)
    if optimizer.name == "adam_inverse_sqrt":
        return InverseSqrtAdam(groups, options)
    return getattr(torch.optim, _PYTORCH[optimizer.name])(groups, **options)

"""Adam as TensorFlow computes it, and tensor2tensor's variant that updates on every n-th call."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


def tensorflow_adam_update(
    param: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float = 0.0,
) -> None:
    """Take one Adam step in place, under `no_grad`. `state` starts empty and gets `torch.optim.Adam`'s keys.

    TensorFlow adds `eps` before the bias correction and PyTorch after it, so they differ for tiny gradients.
    """
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.int64)
        state["exp_avg"] = torch.zeros_like(param)
        state["exp_avg_sq"] = torch.zeros_like(param)
    beta1, beta2 = betas
    step = int(state["step"].add_(1))
    mean = state["exp_avg"].lerp_(grad, 1 - beta1)
    square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    if weight_decay:
        param.mul_(1 - lr * weight_decay)
    rate = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    param.addcdiv_(mean, square.sqrt().add_(eps), value=-rate)


class MultistepAdam(torch.optim.Optimizer):
    """Adam on the mean gradient of every `n` calls of `step` (Saunders et al. 2018, arXiv 1805.00456).

    Call `step` and `zero_grad` after each micro-batch. Calls n, 2n, ... change the weights, at the rate that
    is set at that moment; the others only accumulate. With n = 1 this is TensorFlow's Adam.
    `weight_decay` is decoupled, and a parameter without a gradient in a whole cycle is left alone.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        n: int = 1,
        weight_decay: float = 0.0,
    ) -> None:
        if isinstance(n, bool) or not isinstance(n, int) or n < 1:
            raise ValueError(f"n is the number of calls for each update and must be 1 or more, not {n!r}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be at least 0 and below 1, not {betas}")
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}")
        # The cycle lives in the groups because `state_dict` saves those.
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "n": n, "calls": 0}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        cycle = self.param_groups[0] if self.param_groups else self.defaults
        if param_group.get("n", cycle["n"]) != cycle["n"]:
            raise ValueError("all parameter groups share one n; pass it to MultistepAdam itself")
        super().add_param_group(param_group)
        self.param_groups[-1].update(n=cycle["n"], calls=cycle["calls"])

    @property
    def counter(self) -> int:
        """tensor2tensor's `iter`: 0 when the next call will change the weights."""
        group = self.param_groups[0]
        return (group["calls"] + 1) % group["n"]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        updates = self.counter == 0
        for group in self.param_groups:
            group["calls"] += 1
            settings = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
            for param in group["params"]:
                grad = None if param.grad is None else param.grad.to_dense()
                if group["n"] > 1:
                    grad = self._accumulate(param, grad, group["n"], updates)
                if grad is not None:
                    tensorflow_adam_update(param, grad, self.state[param], **settings)
        return loss

    def _accumulate(self, param: Tensor, grad: Tensor | None, n: int, ends_cycle: bool) -> Tensor | None:
        """Add `grad` to the cycle's sum, and give up the mean when the cycle ends."""
        state = self.state[param]
        if grad is not None:
            state["grad_acc"] = state["grad_acc"].add_(grad) if "grad_acc" in state else grad.clone()
        return state.pop("grad_acc").div_(n) if ends_cycle and "grad_acc" in state else None

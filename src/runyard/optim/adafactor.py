"""Adafactor (Shazeer and Stern 2018, arXiv 1804.04235) in the form that GPT-2's TPU trainers use."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_SQUARE_FLOOR = 1e-30
_SCALE_FLOOR = 1e-3


def second_moment_decay(step: int, decay_type: str, *, exponent: float = 0.8, beta2: float = 0.999) -> float:
    """The weight of the old second moment in the update after `step` earlier ones."""
    if decay_type == "adam":
        return beta2 * (1 - beta2**step) / (1 - beta2 ** (step + 1))
    return 1 - (step + 1) ** -exponent


class Adafactor(torch.optim.Optimizer):
    """Keeps a row and a column of second moments for each matrix, and one scratch tensor at a time.

    `lr` is relative: a tensor moves by at most `lr` times its own root mean square. `weight_decay` is
    decoupled and comes first. `beta1` above 0 averages the steps, at the cost of a copy of the weights.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        beta1: float = 0.0,
        decay_type: Literal["pow", "adam"] = "pow",
        decay_exponent: float = 0.8,
        beta2: float = 0.999,
        weight_decay: float = 0.0,
    ) -> None:
        if decay_type not in ("pow", "adam"):
            raise ValueError(f"decay_type must be 'pow' or 'adam', not {decay_type!r}")
        betas = {"beta1": beta1, "beta2": beta2}
        rates = {"lr": lr, "decay_exponent": decay_exponent, "weight_decay": weight_decay}
        for name, value in (betas | rates).items():
            if not value >= 0 or (name in betas and value >= 1):
                raise ValueError(f"{name} must be 0 or more{' and below 1' * (name in betas)}, not {value}")
        super().__init__(params, {**rates, **betas, "decay_type": decay_type})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None and param.numel():
                    _update(param, param.grad.to_dense(), self.state[param], group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # PyTorch has just rounded the state to each parameter's type, which may have 16 bits.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, param in zip(saved["params"], group["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    if name != "step":
                        self.state[param][name] = value.to(param.device, _state_type(param))


def _update(param: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    # A restored count comes on the weight's device, where reading it would stall a GPU.
    step = state["step"] = state["step"].cpu() if "step" in state else torch.zeros((), dtype=torch.int64)
    decay = second_moment_decay(
        int(step), group["decay_type"], exponent=group["decay_exponent"], beta2=group["beta2"]
    )
    step.add_(1)

    scratch = grad.to(_state_type(param), copy=True).square_().add_(_SQUARE_FLOOR)
    if param.dim() >= 2:
        rows = _average(state, "exp_avg_sq_row", scratch.mean(-1), decay)
        columns = _average(state, "exp_avg_sq_col", scratch.mean(-2), decay)
        # Roots come first, since an unused row's share of the mean can be too small for float32.
        row_scale = rows.rsqrt() * rows.mean(-1, keepdim=True).sqrt()
        update = scratch.copy_(grad).mul_(row_scale.unsqueeze(-1)).mul_(columns.rsqrt().unsqueeze(-2))
    else:
        update = grad * _average(state, "exp_avg_sq", scratch, decay).rsqrt()

    if group["weight_decay"]:
        param.mul_(1 - group["lr"] * group["weight_decay"])
    update.mul_(group["lr"] * _rms(param).clamp(min=_SCALE_FLOOR) / _rms(update).clamp(min=1.0))
    if group["beta1"]:
        update = _average(state, "exp_avg", update, group["beta1"])
    param.sub_(update)


def _average(state: dict[str, Tensor], name: str, value: Tensor, decay: float) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(value)
    return state[name].mul_(decay).add_(value, alpha=1 - decay)


def _rms(tensor: Tensor) -> Tensor:
    # By rows: one float32 norm over millions of values loses digits, and squaring first needs a copy.
    norms = torch.linalg.vector_norm(tensor, dim=-1, dtype=_state_type(tensor))
    return (norms.square().sum() / tensor.numel()).sqrt()


def _state_type(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)

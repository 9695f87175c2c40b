"""A model's weights: loading them by name, and their float32 masters under bf16."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runyard.base.errors import UserError


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied tensor appears once, under its first name."""
    first_names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return {name: tensor for tensor, name in first_names.items()}


class SkipInitialization(TorchFunctionMode):
    """Skips `nn.init` on parameters that are about to be loaded. For 1.5B of them it takes half a minute."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_init = getattr(function, "__module__", None) == nn.init.__name__
        if is_init and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return function(*args, **kwargs)


@torch.no_grad()
def load_weights(model: nn.Module, tensors: Iterable[tuple[str, Tensor]], origin: str) -> None:
    """Every tensor of the model must be given, in its shape, and no other."""
    targets = model.state_dict(keep_vars=True)
    loaded = set()
    for name, tensor in tensors:
        if name not in targets:
            raise UserError(f"{origin} does not fit this model, which has no tensor '{name}'.")
        if tensor.shape != targets[name].shape:
            shapes = f"{list(tensor.shape)} there and {list(targets[name].shape)} here"
            raise UserError(f"{origin} does not fit this model: the shape of '{name}' is {shapes}.")
        loaded.add(targets[name].copy_(tensor))
    if missing := [name for name, target in targets.items() if target not in loaded]:
        raise UserError(f"{origin} does not fit this model: it lacks '{missing[0]}'.")


class Weights:
    """What the optimizer updates and a checkpoint holds, which is float32 in any precision.

    With `bf16_weights` the model computes on bf16 copies. That is faster than autocast, which casts each
    weight in every pass and runs much else in float32.
    """

    def __init__(
        self,
        model: nn.Module,
        device: str,
        precision: str,
        *,
        bf16_weights: bool,
        without_copy: Set[Tensor] = frozenset(),
    ) -> None:
        self._model = model.to(device)
        self._device = device
        self._autocast = precision == "bf16" and not bf16_weights
        self._copies: dict[Tensor, Tensor] = {}  # from each bf16 parameter to its master
        if precision == "bf16" and bf16_weights:
            for parameter in model.parameters():
                if parameter in without_copy:
                    continue
                self._copies[parameter] = parameter.detach()
                parameter.data = parameter.data.bfloat16()
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(
                        functools.partial(_hand_over, self._copies[parameter])
                    )
        self.trained = {
            name: self._copies.get(parameter, parameter)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """The context for a forward pass."""
        return torch.autocast(self._device, torch.bfloat16) if self._autocast else contextlib.nullcontext()

    def stored(self) -> dict[str, Tensor]:
        return {name: self._copies.get(own, own) for name, own in stored_tensors(self._model).items()}

    @torch.no_grad()
    def clip_gradients(self, limit: float | None, group_of: Callable[[str], str] = lambda name: "") -> Tensor:
        """Scale each group's gradients down to a norm of `limit`. Returns the joint norm that all had."""
        groups = defaultdict(list)
        for name, weight in self.trained.items():
            if weight.grad is not None:
                groups[group_of(name)].append(weight.grad)
        norms = []
        for gradients in groups.values():
            norms.append(norm := torch.nn.utils.get_total_norm(gradients, foreach=self._device != "mps"))
            # Asking whether there is anything to do is free on a CPU, but would stall a GPU.
            if limit is not None and (not norm.is_cpu or norm > limit):
                torch._foreach_mul_(gradients, (limit / norm).clamp(max=1.0))
        return norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms, foreach=False)

    @torch.no_grad()
    def finish_update(self) -> None:
        """Call after the optimizer's step."""
        for weight in self.trained.values():
            weight.grad = None
        if self._copies:
            torch._foreach_copy_(list(self._copies), list(self._copies.values()))

    def are_finite(self) -> bool:
        # A sum is NaN or infinite if any term is, and needs no tensor of flags.
        return bool(torch.stack([weight.detach().sum() for weight in self.trained.values()]).isfinite().all())


def _hand_over(master: Tensor, copy: Tensor) -> None:
    """Micro-batches add up in float32. Each bf16 gradient goes at once, so that all are never held."""
    if (gradient := copy.grad) is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
        copy.grad = None

"""A model's weights: loading them by name, and their float32 masters under 16-bit precision."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runyard.base.errors import UserError

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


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
def load_weights(
    model: nn.Module,
    tensors: Iterable[tuple[str, Tensor]],
    origin: str,
    *,
    into: Mapping[str, Tensor] | None = None,
) -> None:
    """Every tensor of the model must be given, in its shape, and no other. A shard takes its own rows.

    With `into`, the model only says what must be given, and these tensors are filled instead.
    """
    targets = model.state_dict(keep_vars=True)
    into = targets if into is None else into
    loaded = set()
    for name, tensor in tensors:
        if name not in targets:
            raise UserError(f"{origin} does not fit this model, which has no tensor '{name}'.")
        if tensor.shape != targets[name].shape:
            shapes = f"{list(tensor.shape)} there and {list(targets[name].shape)} here"
            raise UserError(f"{origin} does not fit this model: the shape of '{name}' is {shapes}.")
        loaded.add(targets[name])
        if name in into:
            _copy(tensor, into[name])
    if missing := [name for name, target in targets.items() if target not in loaded]:
        raise UserError(f"{origin} does not fit this model: it lacks '{missing[0]}'.")


def _copy(whole: Tensor, target: Any) -> None:
    if _is_sharded(target):
        mesh, target = target.device_mesh, _own_rows(target)
        start = mesh.get_local_rank() * -(-len(whole) // mesh.size())
        whole = whole[start : start + len(target)]
    # `from_pretrained` maps its files, and writing to a mapped page would give each process its own.
    if not (target.device == whole.device and target.dtype == whole.dtype and _same_bits(target, whole)):
        target.copy_(whole)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    first, second = (each.contiguous().view(-1).view(torch.uint8) for each in (first, second))
    return torch.equal(first, second)


def cast(dtypes: Mapping[Tensor, torch.dtype]) -> None:
    for tensor, dtype in dtypes.items():
        tensor.data = tensor.data.to(dtype)


def widening(model: nn.Module, *, frozen_too: bool) -> dict[Tensor, torch.dtype]:
    """What to `cast`: trained 16-bit weights to float32, since most updates are too small to move them.

    With `frozen_too` the frozen ones follow, as they must if the model then computes on its own weights.
    A model that trains only float32 weights, such as adapters on a 16-bit base, is left as it is.
    """
    narrow = {tensor for tensor in (*model.parameters(), *model.buffers()) if _is_half(tensor)}
    trained = {tensor for tensor in narrow if tensor.requires_grad}
    if not trained:
        return {}
    if frozen_too:
        for module in model.modules():
            if not narrow.isdisjoint(module.parameters(recurse=False)):
                module.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
    return dict.fromkeys(narrow if frozen_too else trained, torch.float32)


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALVES.values()


def _widen_inputs(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """A model that was built in 16 bits may cast its inputs to suit."""
    if torch.is_autocast_enabled(next(module.parameters()).device.type):
        return None
    return (
        tuple(value.float() if _is_half(value) else value for value in args),
        {name: value.float() if _is_half(value) else value for name, value in kwargs.items()},
    )


def placeholder(shape: torch.Size, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor that takes no memory."""
    return torch.zeros((), device=device, dtype=dtype).expand(shape)


class Weights:
    """This rank's weights: what a checkpoint holds, and the float32 tensors that collect their gradients.

    With `half` the model computes on 16-bit copies. That is faster than autocast, which casts each weight in
    every pass and runs much else in float32. With `rounding` the model's own are 16-bit already, and are all
    that is kept.

    FSDP may give a shard new storage whenever the model runs, so no view of one outlasts a call here.
    """

    def __init__(
        self,
        model: nn.Module,
        device: str,
        *,
        first_names: Mapping[str, str],
        half: torch.dtype | None,
        rounding: str | None,
        without_copy: Set[Tensor] = frozenset(),
        without_master: Set[str] = frozenset(),
    ) -> None:
        self.model, self._first_names = model.to(device), first_names
        self.device, self.rounding = device, rounding
        self._values: dict[str, Tensor] = {}
        self.trained: dict[str, Tensor] = {}  # the same tensors, but if rounded or sharded mere placeholders
        self.parameters: dict[str, Tensor] = {}  # for each of those, the one that the model computes on
        self._frozen: dict[str, Tensor] = {}
        self._copies: dict[Tensor, Tensor] = {}  # from each trained 16-bit parameter to its master
        self._sharded: dict[Tensor, Tensor] = {}  # from each parameter of FSDP's to its entry in `trained`
        for own_name, parameter in model.named_parameters():
            name = first_names[own_name]
            self._values[name] = parameter
            is_copied = not (rounding or _is_sharded(parameter) or parameter in without_copy)
            if half and is_copied and parameter.is_floating_point():
                if name not in without_master:
                    self._values[name] = parameter.detach()
                parameter.data = parameter.data.to(half)
            if parameter.requires_grad:
                self._train(name, parameter)
            else:
                self._frozen[name] = parameter

    def _train(self, name: str, parameter: Tensor) -> None:
        value, self.parameters[name] = self.value(name), parameter
        is_lent = self.rounding or _is_sharded(parameter)
        self.trained[name] = trained = placeholder(value.shape, self.device) if is_lent else value
        if _is_sharded(parameter):
            self._sharded[parameter] = trained
        elif trained is not parameter:
            parameter.register_post_accumulate_grad_hook(functools.partial(_hand_over, trained))
            if not self.rounding:
                self._copies[parameter] = trained

    def value(self, name: str) -> Tensor:
        """This rank's part of a weight. Do not keep it."""
        tensor = self._values[name]
        return _own_rows(tensor) if _is_sharded(tensor) else tensor

    def stored(self) -> dict[str, Tensor]:
        own = {self._first_names[name]: tensor for name, tensor in stored_tensors(self.model).items()}
        return own | {name: self.value(name) for name in self._values}

    @contextlib.contextmanager
    def lending_shards(self) -> Iterator[None]:
        """Meanwhile `trained` holds the float32 shards themselves, for an optimizer to change in place."""
        lent = {} if self.rounding else self._sharded
        for parameter, trained in lent.items():
            trained.data = _own_rows(parameter)
        yield
        for trained in lent.values():
            trained.data = placeholder(trained.shape, self.device)

    def take_sharded_gradients(self) -> None:
        """Call after a step's last backward pass."""
        for parameter, trained in self._sharded.items():
            if parameter.grad is not None:
                trained.grad, parameter.grad = _own_rows(parameter.grad).float(), None

    def take_gradients(self) -> dict[str, Tensor]:
        gradients = {name: weight.grad for name, weight in self.trained.items() if weight.grad is not None}
        for weight in self.trained.values():
            weight.grad = None
        return gradients

    def assign(self, name: str, value: Tensor, seed: int) -> None:
        kept = self.value(name)
        kept.copy_(round_stochastically(value, kept.dtype, seed) if self.rounding == "stochastic" else value)

    @torch.no_grad()
    def finish_update(self) -> None:
        """Call after the optimizer's step."""
        self.take_gradients()
        if thawed := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            raise UserError(
                f"'{thawed[0]}' was frozen when the model was built, so the optimizer does not have it. To "
                "train it from some step on, fork the run there with a setting that leaves it unfrozen."
            )
        if self._copies:
            torch._foreach_copy_(list(self._copies), list(self._copies.values()))

    def are_finite(self) -> bool:
        # A sum is NaN or infinite if any term is, and needs no tensor of flags.
        sums = [self.value(name).detach().sum(dtype=torch.float32) for name in self.trained]
        return not sums or bool(torch.stack(sums).isfinite().all())


def _is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, whose module takes a second to import."""
    return hasattr(tensor, "to_local")


@torch.no_grad()
def _own_rows(sharded: Any) -> Tensor:
    return sharded.to_local().detach()


def _hand_over(master: Tensor, copy: Tensor) -> None:
    """Micro-batches add up in float32. Each 16-bit gradient goes at once, so that all are never held."""
    if (gradient := copy.grad) is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
        copy.grad = None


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

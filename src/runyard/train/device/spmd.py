"""Says how tensors are divided among XLA's devices. The compiler adds the exchanges that follow from it.

A division decides where values are and never what they are, so a model needs to know nothing of it.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from runyard.train.device import xla
from runyard.train.device.xla_operators import replace_operators


def is_on_xla(value: object) -> bool:
    """Of a tensor, or of a module's weights."""
    tensor = next(value.parameters(), None) if isinstance(value, nn.Module) else value
    return isinstance(tensor, Tensor) and tensor.device.type == "xla"


def spread_model(model: nn.Module, blocks: Set[nn.Module], *, is_sharded: bool) -> None:
    """Move it to the devices, each of which will take some rows of every input."""
    replace_operators()
    # `Module.to` would untie a parameter that two modules hold.
    moved = {old: nn.Parameter(old.detach().to("xla"), old.requires_grad) for old in model.parameters()}
    for module in model.modules():
        module._parameters.update({name: moved[old] for name, old in _own_weights(module).items()})
    for weight in moved.values():
        place(weight, is_sharded=is_sharded)
        if weight.requires_grad:
            weight.register_hook(functools.partial(place, is_sharded=is_sharded))
    model.to("xla")
    model.register_forward_pre_hook(_split_inputs, with_kwargs=True)
    model.register_forward_hook(_run_evaluation)
    if is_sharded:
        in_blocks = {module for block in blocks for module in block.modules()}
        for unit in {*blocks, model}:
            own = [module for module in unit.modules() if unit in blocks or module not in in_blocks]
            unit.forward = functools.partial(_on_whole_weights, own, unit.forward)


def place(tensor: Tensor, *, is_sharded: bool) -> None:
    """Of a weight, a gradient or a moment. Shards are equal, so they may be fewer than the devices."""
    parts = [math.gcd(size, xla.device_count() if is_sharded else 1) for size in tensor.shape]
    if parts:
        _divide(tensor, parts.index(max(parts)), max(parts))


def to_host(tensor: Tensor) -> Tensor:
    """One of XLA's tensors, whole and on the CPU, for which every host must ask. Any other is left alone."""
    # `cpu` alone would compile its gather anew at every call.
    return _gathered(tensor.detach()).cpu() if is_on_xla(tensor) else tensor


def model_on_host(model: nn.Module) -> nn.Module:
    """For generating, where each token would compile a program. Every host must ask for it."""
    if not is_on_xla(model):
        return model
    copies: dict[int, Any] = {id(buffer): to_host(buffer) for buffer in model.buffers()}
    copies |= {id(weight): nn.Parameter(to_host(weight), False) for weight in model.parameters()}
    return copy.deepcopy(model, copies)


class Recomputed(nn.Module):
    """One call of a block through torch_xla's checkpoint. The compiler would merge the two runs of PyTorch's.

    That takes and gives only tuples. It finds the block's weights, to gather them again, through this module.
    """

    def __init__(self, block: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.block, self._function = block, function

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        from torch_xla.utils.checkpoint import checkpoint

        inputs, self._input_tree = tree_flatten((args, kwargs))
        # If no input had a gradient, as after frozen embeddings, the block's weights would get none.
        outputs = checkpoint(self._flat, torch.zeros((), device="xla", requires_grad=True), *inputs)
        return tree_unflatten(outputs, self._output_tree)

    def _flat(self, _anchor: Tensor, *inputs: Any) -> tuple[Any, ...]:
        args, kwargs = tree_unflatten(inputs, self._input_tree)
        outputs, self._output_tree = tree_flatten(self._function(*args, **kwargs))
        return tuple(outputs)


def _on_whole_weights(
    modules: Sequence[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Left to choose, the compiler keeps the weights in their shards and gathers the whole batch instead."""
    held = [(module, _own_weights(module)) for module in modules]
    gathered = functools.cache(_gathered)  # a tied weight is gathered once
    try:
        for module, weights in held:
            module._parameters.update({name: gathered(weight) for name, weight in weights.items()})
        return forward(*args, **kwargs)
    finally:
        for module, weights in held:
            module._parameters.update(weights)


def _own_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _gathered(tensor: Tensor) -> Any:
    """A copy that every device has whole, as it has the copy's gradient."""
    if not is_on_xla(tensor):
        return tensor
    whole = tensor * tensor.new_ones(())  # a clone would be the same data, which is divided already
    _replicate(whole)
    if whole.requires_grad:
        whole.register_hook(_replicate)
    return whole


def _replicate(tensor: Tensor) -> None:
    _divide(tensor, 0, 1)


def _split_inputs(_model: nn.Module, args: Any, kwargs: Any) -> None:
    """Unequal parts would be gathered again at the model's first reshape."""
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, Tensor) and is_on_xla(value) and value.ndim:
            _divide(value, 0, math.gcd(len(value), xla.device_count()))


def _run_evaluation(model: nn.Module, _args: Any, _output: Any) -> None:
    """Reading each of the sums would otherwise run the model again."""
    if not torch.is_grad_enabled() and is_on_xla(model):
        xla.run_recorded()


def _divide(tensor: Tensor, dimension: int, parts: int) -> None:
    from torch_xla.distributed.spmd import mark_sharding

    if tensor.numel() and xla.device_count() > 1:
        axes = tuple(0 if at == dimension and parts > 1 else None for at in range(tensor.ndim))
        mark_sharding(tensor, _mesh(parts), axes)


@functools.cache
def _mesh(parts: int) -> Any:
    from torch_xla.distributed.spmd import Mesh

    return Mesh(list(range(xla.device_count())), (parts, xla.device_count() // parts))

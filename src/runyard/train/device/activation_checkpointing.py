"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runyard.base.errors import UserError
from runyard.train.device import spmd


def blocks_of(model: nn.Module) -> set[nn.Module]:
    """The `blocks` of the model and of each of its parts, and the layers that `transformers` marks."""
    named = {block for module in model.modules() for block in getattr(module, "blocks", ())}
    kinds = {kind for module in model.modules() for kind in getattr(module, "_no_split_modules", None) or ()}
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    marked = {
        layer
        for layers in lists
        for layer in layers
        if type(layer).__name__.removeprefix("FSDP") in kinds or _is_a(layer, "GradientCheckpointingLayer")
    }
    return named | marked.difference(*(block.modules() for block in named))


def _is_a(value: object, name: str) -> bool:
    """Whether it is of this class of `transformers`, which need not be installed."""
    return any(
        kind.__name__ == name and kind.__module__.startswith("transformers.") for kind in type(value).__mro__
    )


def recompute_blocks(model: nn.Module, *, half: torch.dtype | None) -> set[Tensor]:
    """Applies to all its blocks. Parameters keep their names.

    With `half` a block rounds its weights each time it runs, so that no lasting copy of them is
    needed. Returns the parameters that are used only in that way.
    """
    if not (blocks := blocks_of(model)):
        raise UserError("train.activation_checkpointing needs a model with `blocks`, a list of its layers.")
    for block in blocks:
        block.forward = functools.partial(_recomputed, _Plain(block), half)
    if not half:
        return set()
    outside = set(model.modules()).difference(*(block.modules() for block in blocks))
    everything: set[Tensor] = set(model.parameters())
    return everything.difference(*(module.parameters(recurse=False) for module in outside))


class _Plain(nn.Module):
    """A block with the `forward` that it had."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.forward = block, block.forward


def _recomputed(block: _Plain, half: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    forward = functools.partial(_in_half, block, half) if half else block.forward
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    kwargs = {name: _unless_cache(value) for name, value in kwargs.items()}
    if spmd.is_on_xla(block):
        return spmd.Recomputed(block, forward)(*map(_unless_cache, args), **kwargs)
    return checkpoint(forward, *map(_unless_cache, args), use_reentrant=False, **kwargs)


def _unless_cache(value: Any) -> Any:
    """`transformers` keeps keys and values by default, and a block that runs twice would add them twice."""
    if not hasattr(value, "get_seq_length"):
        return value
    if value.get_seq_length():
        raise UserError("train.activation_checkpointing cannot be used with past_key_values.")
    return None


def _in_half(block: _Plain, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    rounded = {name: weight.to(half) for name, weight in block.named_parameters()}
    return torch.func.functional_call(block, rounded, args, kwargs)

"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runyard.base.errors import UserError


def blocks_of(model: nn.Module) -> set[nn.Module]:
    """The `blocks` of the model and of each of its parts."""
    return {block for module in model.modules() for block in getattr(module, "blocks", ())}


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
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _in_half(block: _Plain, half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    rounded = {name: weight.to(half) for name, weight in block.named_parameters()}
    return torch.func.functional_call(block, rounded, args, kwargs)

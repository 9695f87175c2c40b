"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runyard.base.errors import UserError


def recompute_blocks(model: nn.Module, *, cast_to_bf16: bool) -> set[Tensor]:
    """Applies to the `blocks` of the model and of each of its parts. Parameters keep their names.

    With `cast_to_bf16` a block rounds its weights each time it runs, so that no lasting copy of them is
    needed. Returns the parameters that are used only in that way.
    """
    blocks = {block for module in model.modules() for block in getattr(module, "blocks", ())}
    if not blocks:
        raise UserError("train.activation_checkpointing needs a model with `blocks`, a list of its layers.")
    for block in blocks:
        block.forward = functools.partial(_recomputed, _Plain(block), cast_to_bf16)
    if not cast_to_bf16:
        return set()
    outside = set(model.modules()).difference(*(block.modules() for block in blocks))
    everything: set[Tensor] = set(model.parameters())
    return everything.difference(*(module.parameters(recurse=False) for module in outside))


class _Plain(nn.Module):
    """A block with the `forward` that it had."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.forward = block, block.forward


def _recomputed(block: _Plain, cast_to_bf16: bool, /, *args: Any, **kwargs: Any) -> Any:
    forward = functools.partial(_in_bf16, block) if cast_to_bf16 else block.forward
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _in_bf16(block: _Plain, /, *args: Any, **kwargs: Any) -> Any:
    rounded = {name: weight.bfloat16() for name, weight in block.named_parameters()}
    return torch.func.functional_call(block, rounded, args, kwargs)

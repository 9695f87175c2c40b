"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runyard.base.errors import UserError


def recompute_blocks(model: nn.Module) -> None:
    """Applies to the `blocks` of the model and of each of its parts. Parameters keep their names."""
    blocks = {block for module in model.modules() for block in getattr(module, "blocks", ())}
    if not blocks:
        raise UserError("train.activation_checkpointing needs a model with `blocks`, a list of its layers.")
    for block in blocks:
        block.forward = functools.partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)

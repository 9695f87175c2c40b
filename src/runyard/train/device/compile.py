"""`train.compile`: when it pays, and compiling a model block by block."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from runyard.nn.kernels import can_build_kernels
from runyard.train.device.activation_checkpointing import blocks_of

_LEAST_PARAMETERS = 5_000_000  # a smaller model has usually finished in the time that compiling takes


def compiling_pays(model: nn.Module, device: str, *, fixed_shapes: bool) -> bool:
    """What `auto` means. The run's length plays no part, so that a lengthened run matches a longer one.

    With changing shapes, the code that is generated depends on the batch that came first, and a resumed run
    would round differently.
    """
    is_large = sum(parameter.numel() for parameter in model.parameters()) >= _LEAST_PARAMETERS
    if not (device == "cuda" and fixed_shapes and is_large and blocks_of(model) and can_build_kernels()):
        return False
    from torch._inductor import config

    return hasattr(config, "deterministic")  # older compilers choose among kernels by timing them


def compile_blocks(model: nn.Module, *, fixed_shapes: bool) -> None:
    """Blocks share their compiled code, so this takes seconds where a whole model takes minutes."""
    from torch._functorch import config

    # Otherwise dropout in a recomputed block gets a generator of its own, which no later seed reaches.
    config.graphsafe_rng_functionalization = False
    for block in blocks_of(model) or {model}:
        compiled = torch.compile(block.forward, dynamic=False if fixed_shapes else None)
        block.forward = functools.partial(_compiled_in_training, compiled, block.forward)


def _compiled_in_training(
    compiled: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Evaluation and generation bring shapes of their own, each of which would be compiled again."""
    return (compiled if torch.is_grad_enabled() else plain)(*args, **kwargs)

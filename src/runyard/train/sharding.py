"""FSDP2: each replica keeps some rows of every weight, and a block is whole only while it runs."""

import warnings
from collections import Counter
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from runyard.train.ranks import Ranks
from runyard.train.recomputing import blocks_of


def shard(model: nn.Module, replicas: Ranks, device: str, dtype: torch.dtype | None) -> FSDPModule:
    """Passes run on copies in `dtype`, if one is given. A weight without rows stays whole everywhere."""
    assert replicas.group is not None
    options: dict[str, Any] = {
        "mesh": DeviceMesh.from_group(replicas.group, device),
        "mp_policy": MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False),
        "ignored_params": {weight for weight in model.parameters() if not weight.ndim},
    }
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # of no concern to users
    for module in [*_separate_blocks(model), model]:
        unit = fully_shard(module, **options)
        # Each loss is divided by the whole batch's count already, so gradients add up.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    return cast(FSDPModule, model)


def _separate_blocks(model: nn.Module) -> list[nn.Module]:
    """Those whose weights nothing else has, inner ones first. The rest are gathered with the model."""
    blocks = blocks_of(model)
    holders = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    separate = []
    for block in reversed([module for module in model.modules() if module in blocks]):
        own = Counter(weight for module in block.modules() for weight in module.parameters(recurse=False))
        if own and all(holders[weight] == count for weight, count in own.items()):
            separate.append(block)
    return separate

"""FSDP2: each replica keeps some rows of every weight, and a block is whole only while it runs."""

import functools
import itertools
import warnings
from collections import Counter
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from runyard.data.order import derive_seed
from runyard.train.device.activation_checkpointing import blocks_of
from runyard.train.parallel.group import RankGroup
from runyard.train.weights import masters


class Shards:
    """Shards `model` in place. Passes run on copies in `dtype`, if one is given."""

    def __init__(
        self,
        model: nn.Module,
        replicas: RankGroup,
        device: str,
        dtype: torch.dtype | None,
        kept_as: dict[Tensor, torch.dtype],
    ) -> None:
        """The tensors of `kept_as` are cast, and taken out of it, a block at a time: all may not fit."""
        assert replicas.group is not None
        self._model = model
        self._whole: dict[str, list[nn.Parameter]] = {}  # each unit's trained weights, as its passes see them
        self._watched: set[nn.Parameter] = set()
        self._calls: list[str] = []
        self._reached: set[str] = set()
        options: dict[str, Any] = {
            "mesh": DeviceMesh.from_group(replicas.group, device),
            "mp_policy": MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False),
            "ignored_params": {weight for weight in model.parameters() if not weight.ndim},  # have no rows
        }
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # advice for its callers
        names = {module: name for name, module in model.named_modules()}
        for module in [*_separate_blocks(model), model]:
            own = itertools.chain(module.parameters(), module.buffers())
            masters.cast({tensor: kept_as.pop(tensor) for tensor in own if tensor in kept_as})
            unit = fully_shard(module, **options)
            # Each loss is divided by the whole batch's count already, so gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            module.register_forward_pre_hook(functools.partial(self._watch, names[module]))
            module.register_forward_hook(functools.partial(self._await_backward, names[module]))

    def before_backward(self, *, is_last: bool) -> None:
        """Gradients are exchanged in a step's last backward pass only."""
        cast(FSDPModule, self._model).set_requires_gradient_sync(is_last)

    def forget_passes(self) -> None:
        self._calls.clear()
        self._reached.clear()

    def calls(self) -> int:
        """A digest of the blocks that were called since `forget_passes`, in their order."""
        return derive_seed(0, *self._calls)

    def reached(self) -> set[str]:
        """The weights that this rank's samples have reached. The others may have a gradient of zeros."""
        return self._reached

    def _watch(self, prefix: str, unit: nn.Module, _inputs: Any) -> None:
        """FSDP has just put the unit's whole weights in place. They are the same objects each time."""
        self._calls.append(prefix)
        for name, weight in unit.named_parameters(prefix):
            if weight.requires_grad and not isinstance(weight, DTensor) and weight not in self._watched:
                self._watched.add(weight)
                if weight.ndim:
                    self._whole.setdefault(prefix, []).append(weight)
                weight.register_post_accumulate_grad_hook(functools.partial(self._note, name))

    def _await_backward(self, prefix: str, _unit: nn.Module, _inputs: Any, output: Any) -> None:
        results = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
        torch.autograd.graph.register_multi_grad_hook(
            results, functools.partial(self._start_gradients, prefix), mode="any"
        )

    def _start_gradients(self, prefix: str, _gradient: Any) -> None:
        """FSDP exchanges only the gradients that exist, and each rank's samples may reach other weights."""
        for weight in self._whole.get(prefix, ()):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    def _note(self, name: str, _weight: Tensor) -> None:
        self._reached.add(name)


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

"""Which ranks hold each of a model's tensors, and how a divided model is made whole for a while."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runyard.base.errors import UserError
from runyard.train.device.activation_checkpointing import blocks_of
from runyard.train.parallel.layout import Layout
from runyard.train.parallel.pipeline import Stage
from runyard.train.parallel.streaming import Streaming
from runyard.train.weights.masters import Weights, placeholder, stored_tensors


class Placement:
    """Tensors go by their first names in the whole model, as in a checkpoint."""

    def __init__(
        self, model: nn.Module, layout: Layout, device: str, kept_as: Mapping[Tensor, torch.dtype]
    ) -> None:
        """`kept_as` has the types that some weights are yet to be given."""
        self.layout, self._device = layout, device
        tensors = stored_tensors(model)
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._dtypes = {name: kept_as.get(tensor, tensor.dtype) for name, tensor in tensors.items()}
        self.weight_names = [name for name, _ in model.named_parameters()]
        self.buffer_names = sorted(tensors.keys() - set(self.weight_names))
        self._split = {name for name in self.weight_names if layout.is_sharded and self.shapes[name]}
        first = {tensor: name for name, tensor in tensors.items()}
        self.first_names = {name: first[tensor] for name, tensor in model.state_dict(keep_vars=True).items()}
        self.stages_of = dict.fromkeys(tensors, (0,)) if not layout.is_pipelined else self._cut(model)
        self.owners = self._share_out()
        self.skeleton = _without_weights(model, device) if layout.is_divided else model

    def held_by(self, part: nn.Module) -> dict[str, Tensor]:
        """The tensors of this rank's part of the model, under every name that they have in the whole."""
        own = {self.first_names[name]: tensor for name, tensor in stored_tensors(part).items()}
        return {name: own[first] for name, first in self.first_names.items() if first in own}

    def is_split(self, name: str) -> bool:
        """Whether each replica holds only some of its rows."""
        return name in self._split

    def is_first_holder(self, name: str) -> bool:
        """Of the stages that a weight is tied across, only one speaks for it."""
        return self.stages_of[name][0] == self.layout.stages.index

    def counts_here(self, name: str) -> bool:
        """Whether this rank's part of the tensor belongs in a sum over all ranks."""
        return self.is_first_holder(name) and (self.is_split(name) or self.layout.replicas.index == 0)

    def is_kept_here(self, name: str) -> bool:
        """Whether this replica is the one that handles the tensor when that has to be whole."""
        return self.owners[name] == self.layout.replicas.index

    @contextlib.contextmanager
    def gathered(self, weights: Weights, dtype: torch.dtype | None) -> Iterator[nn.Module]:
        """A plain model with all the weights, in `dtype` if one is given. Every rank must ask for it."""
        if not self.layout.is_divided:
            yield weights.model
            return
        own, tensors = weights.stored(), stored_tensors(self.skeleton)
        try:
            for name, tensor in tensors.items():
                tensor.data = self._whole(own, dtype, name)
            for stage in range(self.layout.stages.size):
                from_there = (tensor for name, tensor in tensors.items() if self.stages_of[name][0] == stage)
                self.layout.stages.broadcast(stage, (tensor.data for tensor in from_there))
            yield self.skeleton
        finally:
            for name in self.weight_names:
                tensors[name].data = placeholder(self.shapes[name], self._device)

    @contextlib.contextmanager
    def streamed(self, weights: Weights, dtype: torch.dtype | None) -> Iterator[nn.Module]:
        """Like `gathered`, but of a sharded model's blocks only those in use are whole."""
        if self.layout.is_pipelined or not self.layout.is_sharded or not (blocks := self._blocks()):
            with self.gathered(weights, dtype) as model:
                yield model
            return
        gather = functools.partial(self._whole, weights.stored(), dtype)
        tensors, in_blocks = stored_tensors(self.skeleton), {name for block in blocks for name in block}
        try:
            for name, tensor in tensors.items():
                absent = placeholder(tensor.shape, self._device, self._kind(name, dtype))
                tensor.data = absent if name in in_blocks else gather(name)
            with Streaming(blocks, gather, self.layout.replicas) as streaming:
                yield self.skeleton
            streaming.serve_others()
        finally:
            for name in self.weight_names:
                tensors[name].data = placeholder(self.shapes[name], self._device)

    def _blocks(self) -> list[dict[str, Tensor]]:
        """The skeleton's weights by block, in the same order on every rank."""
        blocks = blocks_of(self.skeleton)
        names = {weight: name for name, weight in self.skeleton.named_parameters()}
        inner_first = reversed([module for module in self.skeleton.modules() if module in blocks])
        found = [
            {names.pop(each): each for each in block.parameters() if each in names} for block in inner_first
        ]
        return [dict(block) for block in found if block]

    def _kind(self, name: str, dtype: torch.dtype | None) -> torch.dtype:
        kept = self._dtypes[name]
        return dtype if dtype and kept.is_floating_point and name not in self.buffer_names else kept

    def _whole(self, own: Mapping[str, Tensor], dtype: torch.dtype | None, name: str) -> Tensor:
        """Another stage's tensor is left to be filled."""
        shape, kind = self.shapes[name], self._kind(name, dtype)
        if name not in own:
            return torch.empty(shape, dtype=kind, device=self._device)
        part = own[name].detach().to(kind)
        whole = self.layout.replicas.gather_rows(part, shape[0]) if self.is_split(name) else part
        assert whole is not None
        return whole

    def _cut(self, model: nn.Module) -> dict[str, tuple[int, ...]]:
        layers = self.layout.config.stages or []
        held = [
            {self.first_names[name] for name in Stage(model, layers, index).state_dict()}
            for index in range(len(layers))
        ]
        stages = {name: tuple(at for at, names in enumerate(held) if name in names) for name in self.shapes}
        if stray := [name for name, holders in stages.items() if not holders]:
            raise UserError(f"parallel.stages: '{stray[0]}' is not in the model's embed, blocks or head.")
        return stages

    def _share_out(self) -> dict[str, int]:
        """For each tensor of this stage, largest first, a replica: the one that has the least so far."""
        loads = [0] * (self.layout.replicas.size if self.layout.is_sharded else 1)
        owners = {}
        for name in sorted(self.shapes, key=lambda name: -self.shapes[name].numel()):
            if self.layout.stages.index in self.stages_of[name]:
                owners[name] = loads.index(min(loads))
                loads[owners[name]] += self.shapes[name].numel()
        return owners


def _without_weights(model: nn.Module, device: str) -> nn.Module:
    """A copy whose weights take no memory."""
    stand_ins: dict[int, Any] = {
        id(weight): nn.Parameter(placeholder(weight.shape, device), weight.requires_grad)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, stand_ins).to(device)

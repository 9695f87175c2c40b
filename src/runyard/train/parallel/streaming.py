"""Evaluation of a sharded model: a plain model, each of whose blocks is gathered when its weights are used.

Ranks may run different code, such as generating texts of different lengths. So each says which block it wants
next, and all join in gathering every one that is wanted. A rank that has finished serves the others.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from runyard.base.pulse import pulse
from runyard.train.parallel.group import RankGroup
from runyard.train.weights.masters import placeholder

_READ_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


class Streaming(TorchFunctionMode):
    def __init__(
        self, blocks: Sequence[Mapping[str, Tensor]], gather: Callable[[str], Tensor], replicas: RankGroup
    ) -> None:
        """`blocks` has each block's weights, as placeholders. `gather` makes one whole, on every rank."""
        super().__init__()
        self._blocks, self._gather, self._replicas = blocks, gather, replicas
        self._block_of = {id(weight): at for at, block in enumerate(blocks) for weight in block.values()}
        self._held: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _READ_NO_VALUES:
            used = {self._block_of.get(id(leaf), -1) for leaf in tree_leaves((args, kwargs))} - {-1}
            if not used <= self._held:
                self._hold(used)
        return function(*args, **(kwargs or {}))

    def serve_others(self) -> None:
        while self._hold(set()):
            pulse("evaluate")

    @torch.inference_mode(False)
    @torch.no_grad()
    def _hold(self, used: set[int]) -> bool:
        """Returns whether any rank wanted a block."""
        for at in self._held - used:
            for weight in self._blocks[at].values():
                weight.data = placeholder(weight.shape, str(weight.device), weight.dtype)
        torch.clear_autocast_cache()  # it would keep a 16-bit copy of every block
        lacking = [at in used - self._held for at in range(len(self._blocks))]
        wanted = self._replicas.any_of(lacking)
        for at in (at for at, is_wanted in enumerate(wanted) if is_wanted):
            for name, weight in self._blocks[at].items():
                whole = self._gather(name)
                if lacking[at]:
                    weight.data = whole
        self._held = used
        return any(wanted)

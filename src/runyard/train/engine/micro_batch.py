"""`train.micro_batch_size=auto`: measures trial passes, each of a size that is already known to fit.

It takes the whole batch, or else the largest power of two that fits in 60% of the memory that the weights,
gradients and optimizer leave free. A resume keeps the choice unless `resources.memory` changes.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runyard.train import memory
from runyard.train.engine.trainer import Trainer

_USABLE = 0.6  # the rest is for fragmentation, the kernels' own buffers and longer samples


def choose_micro_batch(trainer: Trainer, device: str, reserved: int | None) -> int:
    """The whole batch if it fits, else a power of two. The model is left as it was."""
    layout = trainer.layout
    whole = layout.config.default_micro_batch(trainer.recipe.config.train.batch_size)
    passes_held = layout.stages.size - layout.stages.index
    if whole == 1:
        return 1
    room = _USABLE * (_free(device, reserved) - _still_to_come(trainer))
    buffers = [(buffer, buffer.clone()) for buffer in trainer.model.buffers()]
    for weight in trainer.weights.trained.values():
        weight.grad = torch.zeros_like(weight)  # so that no pass counts them as its own
    size, tried = 1, 0
    while tried < size < whole:
        tried = size
        with _PeakMemory() as measured:
            trainer.trial_pass(tried)
        # Part of the peak does not grow with the samples, so scaling all of it errs on the safe side.
        fitting = min(layout.world.gather(int(tried * room / max(1, passes_held * measured.peak))))
        size = whole if fitting >= whole else 1 << max(tried, fitting).bit_length() - 1
    trainer.weights.finish_update()
    for buffer, before in buffers:
        buffer.copy_(before)
    return size


def _still_to_come(trainer: Trainer) -> int:
    """The gradients, and the optimizer's state unless it has been restored."""
    optim = trainer.recipe.config.optim
    moments = 0 if trainer.optimizer.state else memory.moments(optim.name, optim.beta1, optim.momentum)
    gradients = trainer.layout.replicas.size if trainer.layout.is_sharded else 1  # whole while they add up
    return (gradients + moments) * sum(weight.nbytes for weight in trainer.weights.trained.values())


def _free(device: str, reserved: int | None) -> int:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return memory.free_memory(reserved)


class _PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside the block held at one time, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (
        leaf for leaf in tree_leaves(values) if type(leaf) in (Tensor, Parameter) and not leaf.is_sparse
    )
    return {storage.data_ptr(): storage for storage in (tensor.untyped_storage() for tensor in tensors)}

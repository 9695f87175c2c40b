"""Room in the host's memory for a copy of the training state, from which a thread writes a checkpoint."""

import contextlib
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor

from runyard.base.allocator import zeros_outside_the_heap
from runyard.train import memory

_BLOCK = 2**26  # a power of two, to which PyTorch would round pinned memory up anyway


class Staging:
    """Blocks of bytes, which each checkpoint reuses."""

    def __init__(self, device: str, reserved: int | None, *, is_alone: bool) -> None:
        """`reserved` is the job's memory. `is_alone` says that no other rank of the job makes a copy."""
        self._is_pinned, self._reserved = device == "cuda", reserved
        self._shares = memory.local_ranks() if is_alone else 1
        self._blocks: list[Tensor] = []
        self._mappings: list[mmap.mmap] = []
        self._used = 0

    def reserve(self, size: int) -> bool:
        """Make room for `size` bytes, if as much again stays free while training is at its peak.

        It looks again before each block, since the other runs of a sweep may be saving too.
        """
        self._used, to_come = 0, memory.below_peak()
        for index, start in enumerate(range(0, size, _BLOCK)):
            if self._is_pinned and index < len(self._blocks):
                continue
            room = (memory.free_memory(self._reserved) - to_come) * self._shares
            if room < 2 * size - start or not self._has_block(index):
                if not self._is_pinned:  # PyTorch never gives pinned memory back
                    self._blocks, self._mappings = [], []
                return False
            self._blocks[index][: size - start : mmap.PAGESIZE] = 0  # only now does the system count it
        return True

    def copy(self, pieces: Iterable[Tensor]) -> list[Tensor]:
        """The same bytes, cut differently, after those that were copied since `reserve`."""
        first = self._used
        for piece in pieces:
            parts = self._between(self._used, self._used + len(piece))
            for part, source in zip(parts, piece.split([len(part) for part in parts]), strict=True):
                part.copy_(source)
            self._used += len(piece)
        return self._between(first, self._used)

    def rest(self) -> None:
        """Until the next `reserve`, the system may take the pages back if it runs short."""
        for mapping in self._mappings:
            with contextlib.suppress(AttributeError, OSError):  # not every system can
                mapping.madvise(mmap.MADV_FREE)

    def _between(self, start: int, end: int) -> list[Tensor]:
        return [
            self._blocks[offset // _BLOCK][max(0, start - offset) : end - offset]
            for offset in range(start - start % _BLOCK, end, _BLOCK)
        ]

    def _has_block(self, index: int) -> bool:
        if index == len(self._blocks):
            with contextlib.suppress(MemoryError, RuntimeError):
                self._blocks.append(self._new_block())
        return index < len(self._blocks)

    def _new_block(self) -> Tensor:
        if self._is_pinned:
            return torch.empty(_BLOCK, dtype=torch.uint8, pin_memory=True)
        self._mappings.append(mapping := zeros_outside_the_heap(_BLOCK))
        with contextlib.suppress(AttributeError, OSError):  # a loading process would keep the old bytes
            mapping.madvise(mmap.MADV_DONTFORK)
        return torch.frombuffer(mapping, dtype=torch.uint8)

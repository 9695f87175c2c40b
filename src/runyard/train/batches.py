"""What passes between a recipe and the trainer at each step. Loads without torch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from runyard.data.order import derive_seed

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


@dataclass(frozen=True)
class Objective:
    """One update. Its loss is the weighted sum of the model's named sums, each divided by its count."""

    name: str = "train"
    weights: Mapping[str, float] = field(default_factory=lambda: {"loss": 1.0})


@dataclass(frozen=True)
class Draw:
    """The samples of one batch."""

    stream: str  # the objective's name in training; `valid` or `test` in evaluation
    ids: Sequence[int]
    positions: Sequence[int]  # of each sample in its stream, counting from the start of the run
    seed: int
    step: int | None = None  # finished steps; None in evaluation

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def training(self) -> bool:
        return self.step is not None

    def generator(self, index: int) -> np.random.Generator:
        """Randomness that belongs to one sample, whatever batch or process it is in."""
        return np.random.default_rng(derive_seed(self.seed, self.stream, self.positions[index]))

    def parts(self, size: int) -> Iterator[Draw]:
        return (self._between(start, start + size) for start in range(0, len(self), size))

    def split(self, sizes: Sequence[int]) -> list[Draw]:
        return [self._between(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def share(self, index: int, of: int) -> Draw:
        """One of `of` parts that differ by at most one sample. It may have none."""
        return self._between(-(-index * len(self) // of), -(-(index + 1) * len(self) // of))

    def _between(self, start: int, end: int) -> Draw:
        return dataclasses.replace(self, ids=self.ids[start:end], positions=self.positions[start:end])


@dataclass(frozen=True)
class Batch:
    inputs: Mapping[str, Any]  # the model's keyword arguments; arrays and tensors are moved to its device
    count: float  # what the model's sums run over, such as samples or target tokens
    counts: Mapping[str, float] = field(default_factory=dict)  # for a sum that runs over something else

    def count_of(self, name: str) -> float:
        return self.counts.get(name, self.count)

    def on(self, device: torch.device | str) -> dict[str, Any]:
        """The inputs, with arrays and tensors on the device."""
        import torch

        inputs = dict(self.inputs)
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                value = torch.tensor(value)
            if isinstance(value, torch.Tensor):
                pinned = torch.device(device).type == "cuda" and value.is_cpu  # the copy then overlaps work
                inputs[name] = (value.pin_memory() if pinned else value).to(device, non_blocking=pinned)
        return inputs

    def run(self, model: nn.Module) -> dict[str, Tensor]:
        """The model's named sums."""
        return named_sums(model(**self.on(next(model.parameters()).device)))


def named_sums(output: Any) -> dict[str, Tensor]:
    """A model that returns one tensor has named it `loss`."""
    return output if isinstance(output, dict) else {"loss": output}


def joint_counts(batches: Sequence[Batch]) -> Batch:
    """A batch without inputs that counts what all of these do."""
    names = dict.fromkeys(name for batch in batches for name in batch.counts)
    counts = {name: float(sum(batch.count_of(name) for batch in batches)) for name in names}
    return Batch({}, float(sum(batch.count for batch in batches)), counts)

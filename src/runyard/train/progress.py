"""What a run has done so far, which is all that a checkpoint holds besides tensors and assets."""

from typing import Any

import msgspec

from runyard.train.loss_scale import LossScale


class Progress(msgspec.Struct, kw_only=True):
    """`progress.json`. Positions in the data, rates and randomness all follow from it and the config."""

    step: int = 0
    restored_step: int = 0  # where the run began, if it restored everything from `train.init_from`
    optimizer: str
    tokens: float | None = None  # what the batches have counted; None if a checkpoint did not say
    loss_scale: LossScale | None = None  # of fp16
    idle_steps: int = 0  # whose updates all overflowed; the rate's schedule waits for them
    evaluations: list[dict[str, Any]] = []  # a row for each evaluation, with its step
    unlogged: dict[str, tuple[float, int]] = {}  # each metric's sum and count since the last log step

    def add(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            total, count = self.unlogged.get(name, (0.0, 0))
            self.unlogged[name] = (total + value, count + 1)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.unlogged.items()}

    def evaluation(self) -> dict[str, Any] | None:
        """The results at this step, if it was evaluated."""
        return (
            self.evaluations[-1] if self.evaluations and self.evaluations[-1]["step"] == self.step else None
        )

"""What a run has done so far, which is all that a checkpoint holds besides tensors and assets."""

from typing import Any

import msgspec

PATIENCE = 25  # overflows in a row that no scale will cure

_FIRST_SCALE = 2.0**16
_GROWTH_UPDATES = 2000


class LossScale(msgspec.Struct, kw_only=True):
    """A dynamic one is halved by an overflow, and doubled by a long time without one."""

    value: float = _FIRST_SCALE
    is_dynamic: bool = True
    updates: int = 0  # since the last overflow
    overflows: int = 0  # since the last update
    skipped: int = 0  # updates, over the whole run

    def configure(self, setting: float | str) -> None:
        """Apply `train.loss_scale`."""
        self.is_dynamic = isinstance(setting, str)
        if not isinstance(setting, str):
            self.value = setting

    def note(self, *, overflowed: bool) -> None:
        if overflowed:
            self.updates, self.overflows, self.skipped = 0, self.overflows + 1, self.skipped + 1
        else:
            self.updates, self.overflows = self.updates + 1, 0
        if self.is_dynamic and self.updates % _GROWTH_UPDATES == 0:
            self.value *= 0.5 if overflowed else 2.0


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

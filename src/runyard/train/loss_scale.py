"""The factor on an fp16 loss that keeps small gradients from rounding to zero. Loads without torch."""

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

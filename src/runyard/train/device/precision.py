"""What a precision means for a recipe's forward and backward passes."""

import contextlib
from typing import Any

import torch

from runyard.train.device.hardware import Hardware
from runyard.train.weights.masters import HALVES


class Precision:
    def __init__(self, hardware: Hardware, *, runs_in_half: bool) -> None:
        self._hardware, dtype = hardware, HALVES.get(hardware.precision)
        self.half = dtype if runs_in_half else None  # of the weights that the model computes on
        self._autocast = None if runs_in_half else dtype

    def autocasting(self) -> contextlib.AbstractContextManager[Any]:
        """The context for a forward pass."""
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self._hardware.device, self._autocast)

    def products(self) -> contextlib.AbstractContextManager[Any]:
        """The context for any use of the model, backward passes included."""
        if (self._hardware.device, self._hardware.precision) != ("cpu", "fp16"):
            return contextlib.nullcontext()
        from runyard.train.device.cpu_fp16 import WideProducts

        return WideProducts()

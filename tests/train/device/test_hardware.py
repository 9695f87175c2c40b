import warnings

import pytest
import torch

from runyard.base.errors import RunyardError
from runyard.train.config import TrainConfig
from runyard.train.device.hardware import choose_hardware


def test_an_old_driver_fails_only_a_run_that_was_given_gpus(monkeypatch):
    def is_available():
        warnings.warn("The NVIDIA driver is too old (found version 11040). Please update.", stacklevel=1)
        return False

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.raises(RunyardError, match=r"too old \(found version 11040\)\. Install"):
        choose_hardware(TrainConfig(), 1, {}, was_given_gpus=True)
    with pytest.warns(UserWarning, match="too old"):
        assert choose_hardware(TrainConfig(), 1, {}).device == "cpu"

"""Models that are built in 16 bits, or partly frozen."""

import pytest
import torch
from torch import nn
from train.small_recipes import Adapters
from train.test_recipe_interface import Numbers
from train.training import ending, tensors_of, weights_of

from runyard.base.errors import UserError
from runyard.train.weights.source import OPTIMIZER

SETTINGS = {"train.steps": 4, "train.batch_size": 4, "train.precision": "fp32", "optim.lr": 2e-5}


class Quarters(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.frozen, self.last = nn.Linear(1, 3).requires_grad_(False), nn.Linear(3, 1)
        for weight in self.to(dtype).parameters():
            nn.init.constant_(weight, 0.25)
        self.input_type = dtype

    def forward(self, x):
        return -self.last(self.frozen(x[:, None].to(self.input_type))).float().sum()


class InBf16(Numbers):
    def build_model(self):
        return Quarters(torch.bfloat16)


class InFp16(Numbers):
    def build_model(self):
        return Quarters(torch.float16)


class OnCopies(InBf16):
    bf16_weights = True


@pytest.mark.parametrize(
    ("recipe", "precision"),
    [(InBf16, "fp32"), (InFp16, "fp32"), (InBf16, "bf16"), (OnCopies, "fp32"), (OnCopies, "bf16")],
)
def test_16_bit_parameters_get_float32_masters_and_moments(new_run, recipe, precision):
    settings = {**SETTINGS, "train.precision": precision}
    run = new_run(settings, recipe).train().run
    assert float(weights_of(run)["last.bias"]) == pytest.approx(0.25 + 4 * 2e-5, abs=1e-6)
    moments = tensors_of(run, OPTIMIZER)
    assert {moments[f"last.weight/{key}"].dtype for key in ("exp_avg", "exp_avg_sq")} == {torch.float32}
    assert not [name for name in moments if name.startswith("frozen")]
    assert ending(new_run(settings, recipe).train(stop_at=2).train().run) == ending(run)


@pytest.mark.parametrize(
    ("recipe", "precision", "name"),
    [
        (Adapters, "fp32", "base.0.weight"),
        (Adapters, "bf16", "base.0.weight"),
        (OnCopies, "bf16", "frozen.bias"),
    ],
)
def test_a_frozen_16_bit_base_stays_in_16_bits(new_run, recipe, precision, name):
    run = new_run({**SETTINGS, "train.precision": precision}, recipe).train()
    assert run.training.trainer.model.get_parameter(name).dtype == torch.bfloat16
    assert weights_of(run.run)[name].dtype == torch.bfloat16


def test_stored_16_bit_moments_go_on_in_float32(new_run):
    run = new_run(SETTINGS, InBf16).train()
    trainer, stored = run.training.trainer, tensors_of(run.run, OPTIMIZER)
    trainer.updater.restore((name, each.bfloat16() if each.ndim else each) for name, each in stored.items())
    assert {state["exp_avg_sq"].dtype for state in trainer.optimizer.state.values()} == {torch.float32}


def test_a_weight_that_is_unfrozen_midway_is_not_left_untrained_in_silence(new_run):
    class Thawing(InBf16):
        def batch(self, draw, model):
            model.frozen.requires_grad_(draw.step == 2)
            return super().batch(draw, model)

    with pytest.raises(UserError, match=r"'frozen\.weight' was frozen when the model was built"):
        new_run(SETTINGS, Thawing).train()

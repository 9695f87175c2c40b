"""Train mode and eval mode, for models that come as `from_pretrained` gives them."""

import pytest
import torch
from torch import nn
from train.small_recipes import Points
from train.training import ending, weights_of

from runyard.train.weights.modes import enter_train_mode

SETTINGS = {"train.steps": 4, "train.eval_every": 2, "train.batch_size": 4, "train.precision": "fp32"}


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout()).requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(8, 1))
        self.modes_in_training = set()

    def forward(self, x, labels):
        if torch.is_grad_enabled():
            self.modes_in_training.add((self.frozen[2].training, self.head[0].training))
        return (self.head(self.frozen(x))[:, 0] - labels).square().sum()


class Pretrained(Points):
    def build_model(self):
        return Tuned().eval()

    def previews(self, model):
        return {}


class LeavesEvalMode(Pretrained):
    def batch(self, draw, model):
        if draw.step == 2:
            model.eval()
        return super().batch(draw, model)


class LeavesTrainMode(Pretrained):
    def batch(self, draw, model):
        if draw.step == 0:
            model.train()
        return super().batch(draw, model)


RECIPES = [Pretrained, LeavesEvalMode, LeavesTrainMode]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_that_comes_in_eval_mode_resumes_to_identical_weights(new_run, recipe):
    lengthened = new_run({**SETTINGS, "train.steps": 2}, recipe).train().train({"train.steps": 4})
    unbroken = new_run(SETTINGS, recipe).train()
    torch.testing.assert_close(weights_of(lengthened.run), weights_of(unbroken.run), rtol=0, atol=0)
    assert ending(new_run(SETTINGS, recipe).train(stop_at=3).train().run) == ending(unbroken.run)


@pytest.mark.parametrize("recipe", RECIPES)
def test_trained_parts_get_their_dropout_and_frozen_parts_stay_in_eval_mode(new_run, recipe):
    run = new_run(SETTINGS, recipe).train()
    assert run.training.trainer.model.modes_in_training == {(False, True)}
    assert not weights_of(run.run)["frozen.1.running_mean"].any()


def test_a_pretrained_part_trains_but_a_layer_put_in_eval_mode_alone_stays():
    pretrained = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval()
    frozen = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(False)
    model = nn.Sequential(pretrained, frozen, nn.BatchNorm1d(2).eval())
    enter_train_mode(model)
    assert [name for name, module in model.named_modules() if not module.training] == ["2"]

"""A model that keeps state outside its `state_dict` resumes exactly, or the record says that it did not."""

import copy
import os
import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn
from train.training import InProcess, ending

from runyard import Batch, Recipe
from runyard.base.errors import UserError
from runyard.store import checkpoints, records
from runyard.worker import eval as evaluating

SETTINGS = {
    "train": {"steps": 4, "batch_size": 4, "eval_every": 2, "precision": "fp32"},
    "optim": {"lr": 0.01},
}


class Restless(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.hidden = self.zeros = torch.zeros(4)
        self.calls, self.history, self.totals = 0, [], np.zeros(4, np.float32)
        self.noise = self.same_noise = torch.Generator().manual_seed(1)
        self.empty, self.column = np.array([]), torch.zeros(1, 4)[:, 0]
        self.numbers, self.chooser = np.random.default_rng(1), random.Random(1)

    def forward(self, x):
        if self.training:
            self.mean.data.add_(x.mean(0))
            self.totals += x[0].numpy()
            self.calls += 1
            self.history.append(self.numbers.random() + self.chooser.random())
            self.hidden = self.hidden.detach() + self.bias
            x = x + torch.randn(4, generator=self.noise) + torch.randn(4, generator=self.same_noise)
        x = (
            x
            + self.mean
            + self.hidden
            + self.zeros
            + torch.tensor(self.totals)
            + self.calls
            + sum(self.history)
        )
        return super().forward(x).square().sum()


class Hoarding(Restless):
    def forward(self, x):
        self.history.append(x.mean(0))
        return nn.Linear.forward(self, x + sum(self.history)).square().sum()


class Points(Recipe):
    Model = Restless

    def read(self, files):
        return np.loadtxt(files[0], np.float32)

    def build_model(self):
        return self.Model()

    def batch(self, draw, model):
        return Batch({"x": np.stack(self.drawn(draw))}, count=len(draw))


@pytest.fixture
def start(tmp_path):
    np.savetxt(tmp_path / "points.txt", np.random.default_rng(0).normal(size=(24, 4)))
    settings = SETTINGS | {"data": {"train": str(tmp_path / "points.txt")}}
    return lambda recipe=Points: InProcess(tmp_path / "runs", recipe, settings)


@pytest.fixture
def evaluate(monkeypatch):
    monkeypatch.setattr(evaluating, "recipe_class", lambda name: Points)
    return lambda run: evaluating.handle(
        {"run": run.folder, "at": "last", "recipe": "", "config": run.record().job.config}
    )


def test_counters_queues_and_generators_are_restored(start, evaluate):
    expected, run = ending(start().train().run), start().train(stop_at=1).train(stop_at=2).train().run
    assert ending(run) == expected and run.latest().training().inexact == []
    assert evaluate(run)[0].metrics["valid/loss"] == expected[1][-1]["valid/loss"]


def test_what_cannot_be_restored_makes_the_resume_inexact(start):
    run = start(type("Hoarder", (Points,), {"Model": Hoarding})).train(stop_at=2).train().run
    assert run.latest().training().inexact == ["the model's history was not restored at step 2"]


def test_a_model_without_such_state_has_no_files_for_it(start):
    class Still(Restless):
        def forward(self, x):
            return nn.Linear.forward(self, x).square().sum()

    run = start(type("Calm", (Points,), {"Model": Still})).train().run
    assert not list(checkpoints.choose(run, "last").path.glob("attributes*"))


def test_the_held_back_part_of_changed_training_data_is_not_scored(start, evaluate, tmp_path):
    trained = start().train()
    record = trained.run.record()
    record.data = trained.training.recipe.prepare()
    trained.run.write_record(record)
    (file := tmp_path / "points.txt").write_text("".join(sorted(file.read_text().splitlines(True))))
    with pytest.raises(UserError, match="may have been trained on"):
        evaluate(trained.run)


def test_a_file_among_the_training_data_is_not_scored_as_a_test(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluating, "recipe_class", lambda name: Points)
    (data := tmp_path / "data").mkdir()
    for name in ("a", "test", "valid"):
        np.savetxt(data / f"{name}.txt", np.random.default_rng(0).normal(size=(24, 4)))
        os.utime(data / f"{name}.txt", (1, 1))
    given = {"train": str(data), "valid": str(data / "valid.txt")}
    run = InProcess(tmp_path / "runs", Points, SETTINGS | {"data": given}).train().run
    records.write(run.latest().path / "request.json", replace(run.latest().request(), submitted=2))

    def scored(name):
        config = copy.deepcopy(run.record().job.config)
        config["data"]["test"] = str(data / name)
        request = {"run": run.folder, "at": "last", "recipe": "", "config": config}
        return [evaluation.split for evaluation in evaluating.handle(request)]

    with pytest.raises(UserError, match=r"test\.txt, which the run was trained on"):
        scored("test.txt")
    np.savetxt(data / "later.txt", np.ones((4, 4)))
    assert scored("later.txt") == ["valid", "test"]

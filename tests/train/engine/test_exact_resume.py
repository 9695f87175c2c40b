"""A run that is stopped and continued is the run that was never stopped."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from train.test_recipe_interface import Numbers
from train.training import contents, ending, steps_saved, untimed

from runyard.base.errors import UserError
from runyard.store import checkpoints
from runyard.train.recipe import Recipe

from support.cases import mostly_slow

MODERN = {
    "model.positions": "rotary",
    "model.norm": "rms",
    "model.qk_norm": True,
    "model.activation": "relu2",
    "model.token_shift": True,
}


@pytest.mark.parametrize(
    "changes",
    mostly_slow(
        [
            {"optim.name": "adamw", "train.precision": "fp32"},
            {"optim.name": "adamw", "train.precision": "bf16"},
            {"optim.name": "muon", "train.precision": "bf16", "model.dropout": 0.0, **MODERN},
            {"optim.name": "sgd", "optim.momentum": 0.9},
            {"optim.name": "adafactor", "optim.beta1": 0.5},
        ]
    ),
)
def test_stops_between_log_steps_and_in_evaluations_leave_no_trace(new_run, changes):
    changes = {"train.eval_every": 7, **changes}
    unbroken = new_run(changes).train()
    broken = new_run(changes)
    for step in (1, 13, 14, 30):
        assert not broken.train(stop_at=step).finished
        assert steps_saved(broken.run)[-1] == step
    assert broken.train().finished
    assert ending(broken.run) == ending(unbroken.run)
    assert [row["step"] for row in untimed(broken.run) if "valid/loss" in row] == [7, 14, 21, 28, 30]
    assert broken.run.latest().training().inexact == []


def test_another_seed_gives_another_run(new_run):
    assert untimed(new_run().train().run) != untimed(new_run({"train.seed": 1}).train().run)


def test_thirteen_steps_and_a_longer_resume_are_thirty_updates(new_run):
    unbroken = new_run({"train.log_every": 1}).train()
    lengthened = new_run({"train.log_every": 1, "train.steps": 13}).train().train({"train.steps": 30})
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert ending(lengthened.run)[0][name] == ending(unbroken.run)[0][name]
    rates = [[(row["step"], row["lr"]) for row in untimed(each.run)] for each in (lengthened, unbroken)]
    assert rates[0] == rates[1]
    assert [step for step, _ in rates[0]] == list(range(1, 31))
    assert {int(state["step"]) for state in lengthened.training.trainer.optimizer.state.values()} == {30}


def test_an_attempt_after_the_last_checkpoint_changes_nothing(new_run):
    run = new_run().train()
    before = ending(run.run)
    assert run.train().finished
    assert ending(run.run) == before
    assert not (run.run.latest().path / "checkpoints").exists()


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_a_damaged_checkpoint_is_named_and_passed_over(new_run, capsys, damage):
    unbroken = new_run({"train.checkpoint_every": 10}).train()
    broken = new_run({"train.checkpoint_every": 10}).train(stop_at=20)
    file = checkpoints.choose(broken.run, "20").path / "optimizer.safetensors"
    whole = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(whole[: len(whole) // 2] if damage == "cut" else whole[:-1] + bytes([whole[-1] ^ 1]))
    broken.train()
    assert str(file) in capsys.readouterr().err
    assert broken.run.latest().training().start_step == 10
    assert ending(broken.run) == ending(unbroken.run)


def test_recorded_threads_are_reused_and_other_changes_are_admitted(new_run, monkeypatch):
    monkeypatch.setattr("runyard.train.device.hardware.usable_cpus", lambda: 2)
    run = new_run().train(stop_at=3, threads=1).train(stop_at=6, threads=2)
    assert run.run.latest().training().choices["threads"] == 1
    run.train({"train.micro_batch_size": 2}, stop_at=9).train()
    assert run.run.latest().training().inexact == ["micro_batch_size changed from 4 to 2 at step 6"]


def test_a_machine_without_bf16_goes_on_in_fp32_and_says_so(new_run, monkeypatch):
    monkeypatch.setattr("runyard.train.device.hardware.has_fast_bf16", lambda device: True)
    run = new_run().train(stop_at=3)
    monkeypatch.setattr("runyard.train.device.hardware.has_fast_bf16", lambda device: False)
    assert "precision changed from bf16 to fp32 at step 3" in run.train().run.latest().training().inexact


def test_a_lengthened_decay_is_not_called_exact(new_run):
    run = new_run({"optim.schedule_steps": None, "train.steps": 10}).train().train({"train.steps": 20})
    assert run.run.latest().training().inexact == ["schedule_steps changed from 10 to 20 at step 10"]


def test_a_checkpoint_of_another_shape_is_refused_and_kept(new_run):
    run = new_run().train(stop_at=5)
    before = contents(run.run.attempts()[0].path)
    with pytest.raises(UserError, match=r"model\.width=32.*has model\.width=16"):
        run.train({"model.width": 32})
    assert contents(run.run.attempts()[0].path) == before
    assert run.run.latest().training() is None


def test_random_features_that_no_checkpoint_holds_are_the_same_after_a_resume(new_run):
    class Fourier(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = nn.Linear(8, 1)
            self.register_buffer("frequencies", torch.randn(8), persistent=False)

        def forward(self, x):
            return self.last((x[:, None] * self.frequencies).sin()).square().sum()

    class Features(Numbers):
        def build_model(self):
            return Fourier()

    unbroken = new_run({"train.steps": 4}, Features).train()
    assert ending(new_run({"train.steps": 4}, Features).train(stop_at=2).train().run) == ending(unbroken.run)


@pytest.mark.parametrize(
    "shuffle", [random.sample, lambda _, n: np.random.permutation(n), lambda _, n: torch.randperm(n)]
)
def test_a_shuffle_in_read_holds_back_the_same_samples_in_every_attempt_and_seed(new_run, tmp_path, shuffle):
    class Shuffled(Numbers):
        prepare, seen = Recipe.prepare, []

        def read(self, files):
            return [int(number) for number in shuffle(range(40), 40)]

    settings = {"train.steps": 4, "data.train": str(tmp_path / "book.txt")}
    run = new_run(settings, Shuffled)
    held_back = run.train(stop_at=2).training.recipe.samples["valid"]
    assert run.train().training.recipe.samples["valid"] == held_back
    assert (
        new_run({**settings, "train.seed": 1}, Shuffled).train().training.recipe.samples["valid"] == held_back
    )


def test_what_an_own_optimizer_keeps_in_its_groups_is_resumed(new_run):
    class Slowing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                group["updates"] += 1
                for weight in group["params"]:
                    recent = self.state[weight].setdefault("recent", [])
                    recent.append(float(weight.grad))
                    weight -= group["lr"] * sum(recent) / group["updates"]

    class WithOwn(Numbers):
        def optimizer(self, groups, precision):
            return Slowing(groups, {"updates": 0})

    unbroken = new_run({"train.steps": 4}, WithOwn).train()
    broken = new_run({"train.steps": 4}, WithOwn).train(stop_at=1).train(stop_at=3).train()
    assert ending(broken.run) == ending(unbroken.run)


def test_a_run_that_allows_unrepeatable_operations_is_recorded_as_inexact(new_run):
    run = new_run({"train.deterministic": False, "train.steps": 4}).train(stop_at=2).train()
    assert run.run.latest().training().inexact == ["train.deterministic is false"]

"""What the trainer promises to any recipe, shown with recipes small enough to check by hand."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from train.training import ending, steps_saved, untimed, weights_of

from runyard.base.errors import RunyardError, UserError
from runyard.nn.architecture import Architecture
from runyard.nn.loss import IGNORE
from runyard.nn.models.gpt import GPT
from runyard.store import checkpoints
from runyard.train.batches import Batch, Objective
from runyard.train.recipe import Recipe

PLAIN_SGD = {"optim.name": "sgd", "optim.lr": 0.1, "optim.clip": None, "train.precision": "fp32"}


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope, self.offset = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return {"loss": (self.slope * x + self.offset - 1).square().sum(), "pull": self.offset * len(x)}


class Numbers(Recipe):
    def prepare(self, splits=()):
        self.samples = {"train": range(40), "valid": range(11)}
        self.seen = []
        return {}

    def build_model(self):
        return Line()

    def batch(self, draw, model):
        noise = [draw.generator(index).random() for index in range(len(draw))]
        if draw.training:
            self.seen += [(draw.step, *pair) for pair in zip(draw.ids, noise, strict=True)]
        return Batch({"x": np.array(self.drawn(draw), np.float32) / 40}, count=len(draw))


def test_each_step_has_the_same_samples_across_resumes_and_micro_batches(new_run):
    settings = {"train.epochs": 4, "train.batch_size": 8}
    unbroken = new_run(settings, Numbers).train().training.recipe.seen
    broken, seen = new_run(settings, Numbers), []
    for stop, micro_batch in ((7, 8), (10, 3), (12, 1), (None, 5)):
        seen += broken.train({"train.micro_batch_size": micro_batch}, stop_at=stop).training.recipe.seen
    assert seen == unbroken
    epochs = [tuple(sample for _, sample, _ in seen[start : start + 40]) for start in range(0, len(seen), 40)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(40))] * 4
    assert len(set(epochs)) == 4
    assert len({noise for _, _, noise in seen}) == 160


class Uneven(Recipe):
    def prepare(self, splits=()):
        self.samples = {"train": [torch.arange(5) % 7, torch.arange(61) * 3 % 7]}
        return {}

    def build_model(self):
        return GPT(Architecture(vocab_size=7, context=64, layers=1, width=16, heads=2))

    def batch(self, draw, model):
        rows = nn.utils.rnn.pad_sequence(self.drawn(draw), batch_first=True, padding_value=IGNORE)
        inputs = {"tokens": rows[:, :-1].clamp(min=0), "targets": rows[:, 1:]}
        return Batch(inputs, count=int((rows[:, 1:] != IGNORE).sum()))


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_samples_of_4_and_60_tokens_weigh_as_in_one_batch(new_run, micro_batch):
    settings = {**PLAIN_SGD, "train.batch_size": 2, "train.micro_batch_size": micro_batch}
    run = new_run({**settings, "train.steps": 0}, Uneven).train()
    model, samples = run.training.trainer.model, run.training.recipe.samples["train"]
    logits = torch.cat([model.logits(sample[None, :-1])[0] for sample in samples])
    loss = F.cross_entropy(logits, torch.cat([sample[1:] for sample in samples]))
    loss.backward()
    expected = {name: (weight - 0.1 * weight.grad).detach() for name, weight in model.named_parameters()}
    run.train({"train.steps": 1})
    assert untimed(run.run)[-1]["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(weights_of(run.run), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("keep", "remaining"), [(2, [8, 11, 12]), (1, [8, 12])])
def test_the_last_checkpoints_and_the_best_remain(new_run, keep, remaining):
    class BestAtEight(Numbers):
        metric, higher_is_better = "score", True

        def summarize(self, rows):
            return {"score": -abs(self.seen[-1][0] + 1 - 8) if self.seen else -2}

    every = {"train.eval_every": 1, "train.checkpoint_every": 1, "train.keep_checkpoints": keep}
    run = new_run({"train.steps": 12, **every}, BestAtEight).train(stop_at=10).train()
    assert steps_saved(run.run) == remaining
    assert len(list(run.run.path.glob("attempt-*/checkpoints/*"))) == len(remaining)
    assert checkpoints.choose(run.run, "best").step == 8
    only_when_best = new_run({"train.steps": 12, "train.eval_every": 1}, BestAtEight).train()
    assert steps_saved(only_when_best.run) == [8, 12]


def test_a_checkpoint_is_written_when_its_minutes_have_passed(new_run):
    run = new_run({"train.steps": 3, "train.checkpoint_minutes": 1e-9, "train.keep_checkpoints": 3}, Numbers)
    assert steps_saved(run.train().run) == [1, 2, 3]


def test_objectives_update_in_turn_at_each_parameters_multiple_of_the_rate(new_run):
    class Pulled(Numbers):
        def objectives(self, step):
            return [Objective("up", {"pull": -3.0}), Objective("down", {"pull": 1.0})]

        def lr_multiple(self, parameter):
            return {"offset": 0.5, "slope": 1.0}[parameter]

    run = new_run({**PLAIN_SGD, "train.steps": 1}, Pulled).train()
    row = untimed(run.run)[-1]
    assert (row["train/up/pull"], row["train/down/pull"]) == pytest.approx((0.0, 0.15))
    assert float(weights_of(run.run)["offset"]) == pytest.approx(0.1)


def test_gradients_are_clipped_to_their_joint_norm(new_run):
    run = new_run({**PLAIN_SGD, "optim.clip": 0.5, "train.steps": 1, "train.batch_size": 40}, Numbers).train()
    assert untimed(run.run)[-1]["grad_norm"] == pytest.approx(math.hypot(2, 2 * 19.5 / 40))
    assert math.hypot(*weights_of(run.run).values()) == pytest.approx(0.05)


def test_evaluation_history_drives_a_plateau_and_an_early_stop_across_a_resume(new_run, capfd):
    class Plateau(Numbers):
        def rate_factor(self, evaluations):
            return 0.5 ** len(evaluations)

        def should_stop(self, evaluations):
            return len(evaluations) == 3

    settings = {**PLAIN_SGD, "train.steps": 50, "train.eval_every": 2, "train.log_every": 1}
    run = new_run(settings, Plateau).train(stop_at=3).train()
    assert [row["lr"] for row in untimed(run.run)] == [0.1, 0.1, 0.05, 0.05, 0.025, 0.025]
    assert run.finished and "Stopped early at step 6 of 50" in capfd.readouterr().err
    assert ending(run.run) == ending(new_run(settings, Plateau).train().run)


def test_patience_ends_the_run_of_any_recipe_across_a_resume(new_run, capfd):
    settings = {**PLAIN_SGD, "optim.lr": 0, "train.steps": 50, "train.eval_every": 2, "train.patience": 2}
    assert new_run(settings, Numbers).train(stop_at=3).train().finished
    assert "Stopped early at step 6 of 50, by train.patience." in capfd.readouterr().err


def test_patience_without_validation_draws_a_warning(new_run, capfd):
    class Unvalidated(Numbers):
        def size(self, split):
            return 0 if split == "valid" else super().size(split)

    assert new_run({"train.steps": 1, "train.patience": 2}, Unvalidated).train().finished
    assert "train.patience has no effect" in capfd.readouterr().err


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_every_validation_sample_reaches_summarize_once(new_run, micro_batch):
    class Median(Numbers):
        def evaluate(self, draw, model):
            return [{"id": index} for index in draw.ids]

        def summarize(self, rows):
            return {"loss": np.median([row["id"] for row in rows]), "count": len(rows)}

    run = new_run({"train.steps": 0, "train.micro_batch_size": micro_batch}, Median).train()
    assert untimed(run.run) == [{"step": 0, "valid/loss": 5, "valid/count": 11}]


def test_buffers_and_global_generators_resume_exactly_under_autocast(new_run):
    class Normed(nn.Sequential):
        def forward(self, x):
            return super().forward(x[:, None] + float(np.random.rand())).float().square().sum()

    class WithBuffers(Numbers):
        def build_model(self):
            return Normed(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))

    settings = {"train.steps": 6, "train.precision": "bf16"}
    run = new_run(settings, WithBuffers).train(stop_at=3).train()
    assert ending(run.run) == ending(new_run(settings, WithBuffers).train().run)
    assert weights_of(run.run)["1.num_batches_tracked"] == 6


@pytest.mark.parametrize(("poisoned", "words"), [("loss", "train/loss is NaN"), ("rate", "weights are NaN")])
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(new_run, poisoned, words):
    class Poisoned(Numbers):
        def objectives(self, step):
            return [Objective(weights={"loss": math.nan if (poisoned, step) == ("loss", 5) else 1.0})]

        def rate_factor(self, evaluations):
            return math.nan if (poisoned, len(evaluations)) == ("rate", 1) else 1.0

    every = {"train.checkpoint_every": 2, "train.eval_every": 5 if poisoned == "rate" else None}
    run = new_run({**PLAIN_SGD, **every, "train.keep_checkpoints": 1}, Poisoned)
    with pytest.raises(RunyardError, match=f"{words}.* at step 6"):
        run.train()
    assert steps_saved(run.run) == [5 if poisoned == "rate" else 4]
    assert all(weight.isfinite() for weight in weights_of(run.run).values())


def test_a_model_that_returns_no_sum_is_told_so(new_run):
    class PerSample(Line):
        def forward(self, x):
            return self.slope * x

    class Wrong(Numbers):
        def build_model(self):
            return PerSample()

    with pytest.raises(UserError, match="the sum over the batch"):
        new_run({}, Wrong).train()


class Halved(Numbers):
    def clip_group(self, parameter):
        return parameter

    def optimizer(self, groups, precision):
        return torch.optim.SGD(groups, maximize=True)

    def logged(self, step):
        return {"twice": 2 * step}

    def warnings(self, split, results, step):
        return [f"{split} has {sorted(results)} at {step}"]


def test_a_recipe_clips_by_group_brings_an_optimizer_logs_and_warns(new_run, capsys):
    run = (
        new_run({**PLAIN_SGD, "optim.clip": 0.01, "train.steps": 1, "train.batch_size": 40}, Halved)
        .train()
        .run
    )
    assert [float(weight) for weight in weights_of(run).values()] == pytest.approx([-0.001, -0.001])
    (row,) = untimed(run)
    assert row["grad_norm"] == pytest.approx(math.hypot(2, 39 / 40))
    assert row["twice"] == 2
    assert "warning: valid has ['loss', 'pull'] at 1" in capsys.readouterr().err


def test_an_evaluation_that_counts_nothing_is_not_a_loss_of_zero():
    recipe = Numbers(Numbers.Config())
    rows = [{"loss": (3.0, 2), "none": (0.0, 0)}, {"loss": (1.0, 2), "late": (1.0, 4)}]
    assert recipe.summarize(rows) == {"loss": 1.0, "late": 0.25}
    with pytest.raises(UserError, match="'loss' has no mean"):
        recipe.summarize([{"loss": (0.0, 0)}])


@pytest.mark.parametrize(
    ("declared", "expected"),
    [({}, False), ({"metric": "accuracy"}, True), ({"metric": "accuracy", "higher_is_better": False}, False)],
)
def test_the_best_checkpoint_goes_by_the_metrics_name_unless_the_recipe_says(declared, expected):
    assert type("Scored", (Numbers,), declared)(Numbers.Config()).higher_is_better is expected

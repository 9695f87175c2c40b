"""fp16 and its loss scale, half-precision moments, and 16-bit weights."""

import math

import pytest
import torch
from torch import nn
from train.test_recipe_interface import PLAIN_SGD, Numbers
from train.training import ending, tensors_of, untimed, weights_of

from runyard.base.errors import RunyardError, UserError
from runyard.train import progress
from runyard.train.device.cpu_fp16 import WideProducts
from runyard.train.engine import optimizer_step
from runyard.train.weights.masters import round_stochastically
from runyard.train.weights.source import OPTIMIZER

from support.cases import mostly_slow

FP16 = {"train.precision": "fp16", "train.log_every": 1}


@pytest.mark.parametrize(
    ("dtype", "value", "neighbours"),
    [
        (torch.float16, 1 + 3e-4, (1, 1 + 2**-10)),  # the upper one with a chance of 0.3072
        (torch.float16, -1 + 1e-4, (-1, -1 + 2**-11)),  # steps are half as large below a power of two
        (torch.float16, 1e-8, (0, 2**-24)),
        (torch.bfloat16, 3.01, (3, 3 + 2**-6)),
        (torch.bfloat16, -3.005, (-3 - 2**-6, -3)),
    ],
)
def test_stochastic_rounding_is_unbiased(dtype, value, neighbours):
    rounded = round_stochastically(torch.full((200_000,), value), dtype, seed=0).double()
    low, high = neighbours
    assert rounded.unique().tolist() == [low, high]
    assert float(rounded.mean()) == pytest.approx(value, abs=4 * (high - low) / 2 / math.sqrt(len(rounded)))


def test_stochastic_rounding_follows_its_seed_and_keeps_what_is_exact():
    values = torch.linspace(-2, 2, 999)
    first, again, other = (round_stochastically(values, torch.float16, seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    exact = torch.tensor([0, -1, 65504, math.inf, -math.inf, 2**-24]).repeat(99)
    assert torch.equal(round_stochastically(exact, torch.float16, 0).float(), exact)
    assert round_stochastically(torch.tensor([math.nan]), torch.float16, 0).isnan()


class Ones(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2000))

    def forward(self, x):
        return -self.weight.float().sum() * len(x)


class Climbing(Numbers):
    bf16_weights = True

    def build_model(self):
        return Ones()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_stochastic_rounding_learns_where_rounding_to_nearest_stalls(new_run, precision):
    def climbed(rounding):
        settings = {**PLAIN_SGD, "optim.lr": 3e-4, "train.steps": 100, "train.precision": precision}
        scale = {"train.loss_scale": 128} if precision == "fp16" else {}
        run = new_run({**settings, **scale, "train.weight_rounding": rounding}, Climbing).train()
        (weight,) = weights_of(run.run).values()
        assert weight.element_size() == (2 if rounding else 4)
        return float(weight.double().mean()) - 1

    assert climbed("nearest") == 0
    assert climbed(None) == pytest.approx(0.03, rel=1e-3)
    assert climbed("stochastic") == pytest.approx(0.03, rel=0.05)


def test_a_16_bit_first_moment_decays_to_zero(new_run):
    class OnePush(Climbing):
        def build_model(self):
            model = super().build_model()
            model.weight.register_hook(lambda gradient: gradient * (1e-3 if self.step == 0 else 0))
            return model

        def batch(self, draw, model):
            self.step = draw.step
            return super().batch(draw, model)

    settings = {"optim.name": "adam", "optim.first_moment": "fp16", "train.precision": "fp32"}
    run = new_run({**settings, "train.steps": 300}, OnePush).train()
    assert not tensors_of(run.run, OPTIMIZER)["weight/exp_avg"].any()


def test_16_bit_weights_are_refused_for_a_model_that_needs_autocast(new_run):
    with pytest.raises(UserError, match="bf16_weights"):
        new_run({"train.precision": "bf16", "train.weight_rounding": "stochastic"}, Numbers).train()


@pytest.mark.parametrize(
    "changes",
    mostly_slow(
        [
            {**FP16, "train.activation_checkpointing": True},
            {
                **FP16,
                "train.loss_scale": 1024,
                "train.weight_rounding": "stochastic",
                "optim.first_moment": "fp16",
            },
            {"train.precision": "bf16", "train.weight_rounding": "stochastic", "optim.name": "muon"},
            {"train.precision": "fp32", "optim.first_moment": "bf16"},
        ]
    ),
    ids=str,
)
def test_half_precision_follows_float32_and_resumes_exactly(new_run, changes, monkeypatch):
    monkeypatch.setattr(progress, "_GROWTH_UPDATES", 8)
    monkeypatch.setattr(optimizer_step, "_AT_ONCE", 1000)
    short = {"train.steps": 12, "model.dropout": 0.0, "optim.name": changes.get("optim.name", "adamw")}
    unbroken = new_run({**short, **changes}).train()
    assert ending(new_run({**short, **changes}).train(stop_at=4).train().run) == ending(unbroken.run)
    plain = untimed(new_run({**short, "train.precision": "fp32"}).train().run)
    assert untimed(unbroken.run)[-1]["valid/loss"] == pytest.approx(plain[-1]["valid/loss"], abs=0.02)
    assert plain[-1]["valid/loss"] < plain[0]["train/loss"] - 0.2
    sizes = {
        name.rpartition("/")[2]: each.element_size()
        for name, each in tensors_of(unbroken.run, OPTIMIZER).items()
    }
    assert (sizes["exp_avg"], sizes["exp_avg_sq"]) == (2 if "optim.first_moment" in changes else 4, 4)


class Overflowing(Numbers):
    """Its gradient is infinite at step 3, though its loss is not."""

    steps = (2,)

    def build_model(self):
        model = super().build_model()
        model.slope.register_hook(lambda gradient: gradient * (math.inf if self.step in self.steps else 1))
        return model

    def batch(self, draw, model):
        self.step = draw.step
        return super().batch(draw, model)


@pytest.mark.parametrize(("setting", "before", "after"), [("dynamic", 65536, 32768), (512, 512, 512)])
def test_an_overflow_changes_nothing_but_the_scale(new_run, capsys, setting, before, after):
    every = {"train.checkpoint_every": 1, "train.keep_checkpoints": 9}
    settings = {**FP16, **every, "train.steps": 5, "train.loss_scale": setting, "optim.warmup_steps": 10}
    run = new_run(settings, Overflowing).train(stop_at=3).train().run
    for file in ("model.safetensors", OPTIMIZER):
        torch.testing.assert_close(tensors_of(run, file, "3"), tensors_of(run, file, "2"), rtol=0, atol=0)
    assert weights_of(run, "4")["offset"] != weights_of(run, "3")["offset"]
    rows = untimed(run)
    assert [row["lr"] for row in rows] == pytest.approx([0, 3e-5, 6e-5, 6e-5, 9e-5])
    assert [row["loss_scale"] for row in rows] == [before, before, after, after, after]
    assert [row["skipped_updates"] for row in rows] == [0, 0, 1, 1, 1]
    assert "Step 3 overflowed" in capsys.readouterr().err
    assert ending(run) == ending(new_run(settings, Overflowing).train().run)


def test_a_dynamic_scale_grows_after_a_time_without_overflow():
    scale = progress.LossScale()
    for overflowed in [False] * 1999 + [True] + [False] * 1999:
        scale.note(overflowed=overflowed)
    assert scale.value == 32768
    scale.note(overflowed=False)
    assert scale.value == 65536


def test_endless_overflow_is_a_failure(new_run):
    class Hopeless(Overflowing):
        steps = range(99)

    with pytest.raises(RunyardError, match=r"25 updates in a row.*train\.loss_scale=dynamic"):
        new_run({**FP16, "train.steps": 40, "train.loss_scale": 8}, Hopeless).train()


def test_the_scale_saves_a_gradient_that_fp16_would_round_to_zero(new_run):
    class Faint(Ones):
        def forward(self, x):
            return 1e-8 * super().forward(x)

    class Fading(Climbing):
        def build_model(self):
            return Faint()

    norms = [
        untimed(new_run({**FP16, "train.steps": 1, "train.loss_scale": scale}, Fading).train().run)[0][
            "grad_norm"
        ]
        for scale in (1, 16384)
    ]
    assert norms == pytest.approx([0, 1e-8 * math.sqrt(2000)], rel=1e-3)


def test_wide_products_give_fp16_results_and_gradients():
    def results(dtype):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Conv1d(4, 4, 3), nn.Linear(6, 8)]).to(dtype)
        x = layers[1](layers[0](torch.randn(2, 4, 8).to(dtype)))[:, None]
        output = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        output[0, 0, :, :4].clone().addmm_(x[0, 0], x[1, 0].T).sum().backward()
        return [output, *(weight.grad for weight in layers.parameters())]

    with WideProducts():
        halves = results(torch.float16)
    assert {tensor.dtype for tensor in halves} == {torch.float16}
    torch.testing.assert_close(
        [half.float() for half in halves], results(torch.float32), rtol=5e-3, atol=5e-3
    )

import functools

import pytest
import torch

from runyard.nn.architecture import Architecture
from runyard.nn.models.gpt import GPT
from runyard.optim import basic
from runyard.optim.basic import SGD, Adam
from runyard.optim.muon import Muon
from runyard.optim.schedules import rate_factor
from runyard.train.optimizers import parameter_groups

ADAM = {"betas": (0.8, 0.9), "epsilon": 1e-6}
THEIR_ADAM = {"betas": (0.8, 0.9), "eps": 1e-6}


def movement(make, hidden_matrices=False):
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in [(8, 24), (24, 8), (8, 24)]]
    start = [weight.clone() for weight in weights]
    optimizer = make(
        [{"params": weights, "lr": 0.05, "weight_decay": 0.1, "hidden_matrices": hidden_matrices}]
    )
    for _ in range(4):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    return torch.cat([(weight - first).flatten() for weight, first in zip(weights, start, strict=True)])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (functools.partial(SGD, momentum=0.9), functools.partial(torch.optim.SGD, momentum=0.9)),
        (functools.partial(Adam, **ADAM), functools.partial(torch.optim.AdamW, **THEIR_ADAM)),
        (functools.partial(Adam, **ADAM, decoupled=False), functools.partial(torch.optim.Adam, **THEIR_ADAM)),
        (functools.partial(Muon, **ADAM), functools.partial(torch.optim.AdamW, **THEIR_ADAM)),
    ],
)
@pytest.mark.parametrize("large", [0, 2**20], ids=["mapped", "in the heap"])
def test_updates_match_pytorchs(monkeypatch, ours, theirs, large):
    monkeypatch.setattr(basic, "_LARGE", large)
    torch.testing.assert_close(movement(ours), movement(theirs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_matches_pytorchs_to_the_rounding_of_bf16(dtype):
    ours = movement(functools.partial(Muon, **ADAM, dtype=dtype), hidden_matrices=True)
    theirs = movement(functools.partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_vectors_do_not_decay_and_tables_are_not_hidden_matrices():
    model = GPT(Architecture(vocab_size=9, context=4, layers=1, width=8, heads=1, tie_embeddings=False))
    groups = parameter_groups(model, dict(model.named_parameters()), lambda name: 1.0, weight_decay=0.1)
    sizes = {(group["weight_decay"], group["hidden_matrices"]): len(group["params"]) for group in groups}
    assert sizes == {(0.1, False): 3, (0.1, True): 4, (0.0, False): 10}


@pytest.mark.parametrize(
    ("schedule", "warmup", "end", "rates"),
    [
        ("cosine", 0, 500_000, {0: 2.5e-4, 125_000: 2.133883e-4, 250_000: 1.25e-4, 500_000: 0, 507_000: 0}),
        ("cosine", 2000, 500_000, {0: 0, 1: 1.25e-7, 1000: 1.25e-4, 2000: 2.5e-4, 251_000: 1.25e-4}),
        ("constant", 2, 10, {1: 1.25e-4, 99: 2.5e-4}),
        ("linear", 0, 10, {0: 2.5e-4, 8: 5e-5, 11: 0}),
        ("trapezoid", 0, 100, {60: 2.5e-4, 80: 1.25e-4, 100: 0}),
        ("inverse_sqrt", 4, 10, {4: 2.5e-4, 16: 1.25e-4}),
    ],
)
def test_schedules(schedule, warmup, end, rates):
    found = {step: 2.5e-4 * rate_factor(schedule, step, warmup=warmup, end=end) for step in rates}
    assert found == pytest.approx(rates)


def test_a_schedule_ends_at_its_final_fraction():
    assert [rate_factor("linear", step, warmup=0, end=2, final=0.5) for step in range(4)] == [
        1,
        0.75,
        0.5,
        0.5,
    ]

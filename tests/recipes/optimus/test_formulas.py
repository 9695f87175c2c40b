"""Reference values of the schedule, the loss and the metrics, and the order of batches."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal
from torch.utils._python_dispatch import TorchDispatchMode

from runyard.data.buckets import LengthBuckets
from runyard.recipes.optimus import metrics
from runyard.recipes.optimus.model import above_free_bits, kl_by_dimension
from runyard.recipes.optimus.schedule import kl_weight

MEAN = torch.tensor([0, 0.5, 1, 2])
LOG_VARIANCE = torch.tensor([0, 0, -1, math.log(0.25)])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0] * 9 + [0.25, 0.5, 0.75, 1, 1, 1, 1]),
        ({}, [0, 0, 0, 0, 0, 0, 0.4, 0.8, 1, 1]),
        ({"cycles": 2}, [0, 0, 0, 0, 0, 0.5, 1, 1] * 2),
        ({"cycles": 3, "ratio_zero": 0, "ratio_increase": 0.6}, [0, 0.5, 1, 0, 0.5, 1, 0, 0.5, 1, 1]),
        ({"ratio_zero": 0.75, "ratio_increase": 0.5}, [0] * 7 + [0.25]),
        ({"ratio_increase": 0}, [0, 0, 0, 0, 1, 1]),
    ],
)
def test_the_beta_schedule(options, expected):
    settings = {"beta": 1, "ratio_zero": 0.5, "ratio_increase": 0.25, **options}
    found = [kl_weight(step, steps=len(expected), **settings) for step in range(len(expected))]
    assert found == pytest.approx(expected, abs=1e-9)


def test_the_beta_schedule_of_a_long_run_and_past_its_end():
    steps = [25000, 25001, 31250, 37500, 49999, 60000]
    found = [kl_weight(step, steps=50000, beta=0.25, ratio_zero=0.5, ratio_increase=0.25) for step in steps]
    assert found == pytest.approx([0, 2e-5, 0.125, 0.25, 0.25, 0.25], abs=1e-9)


def test_kl_by_dimension():
    assert kl_by_dimension(MEAN, LOG_VARIANCE).tolist() == pytest.approx([0, 0.125, 0.683940, 2.318147])


@pytest.mark.parametrize(
    ("target", "masked", "hinged"),
    [
        (0.01, 3.127087, 3.137087),
        (0.125, 3.002087, 3.252087),
        (0.5, 3.002087, 4.002087),
        (1, 2.318147, 5.318147),
        (3, 0, 12),
    ],
)
def test_free_bits_mask_dimensions_and_have_the_gradient_of_a_hinge(target, masked, hinged):
    kl = kl_by_dimension(MEAN, LOG_VARIANCE).requires_grad_()
    ours, hinge = above_free_bits(kl, target).sum(), ((kl - target).relu() + target).sum()
    assert (ours.item(), hinge.item()) == pytest.approx((masked, hinged))
    torch.testing.assert_close(torch.autograd.grad(ours, kl), torch.autograd.grad(hinge, kl))


def test_perplexity_with_each_divisor():
    marginal = -float(metrics.log_mean_exp(torch.tensor([-10.0, -11, -12], dtype=torch.float64), 0))
    assert marginal == pytest.approx(10.691006)
    row = dict.fromkeys(("nll", "kl", "nll_own_code", "nll_other_code"), np.zeros(1))
    row |= dict.fromkeys(("mean", "log_variance", "latent"), np.zeros((1, 2)))
    found = metrics.summarize([{**row, "nll_marginal": np.array([marginal]), "tokens": np.array([5])}])
    assert (found["perplexity"], found["perplexity_predicted"]) == pytest.approx((8.484163, 14.479757))


def test_active_units():
    assert metrics.active_units(torch.tensor([[0, 0], [0.1, 0.2], [0.05, 0.4]])) == 1
    assert metrics.active_units(torch.tensor([[0.0], [0.15]])) == 1  # only with the divisor n - 1


def posteriors(count, size, spread):
    means, log_variances, noise = torch.randn(
        3, count, size, generator=torch.Generator().manual_seed(0)
    ).double()
    return means * spread, log_variances, means * spread + (log_variances / 2).exp() * noise


def test_mutual_information_in_bands_is_its_definition(monkeypatch):
    monkeypatch.setattr(metrics, "_PAIRS_AT_A_TIME", 7 * 50)
    means, log_variances, latents = posteriors(50, 3, spread=2)
    posterior = Normal(means, (log_variances / 2).exp())
    mixture = posterior.log_prob(latents[:, None]).sum(-1).exp().mean(1).log()
    expected = -posterior.entropy().sum(-1).mean() - mixture.mean()
    assert metrics.mutual_information(means, log_variances, latents) == pytest.approx(float(expected))


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.bytes = max(self.bytes, getattr(result, "nbytes", 0))
        return result


def test_mutual_information_of_10_000_separate_codes_is_their_entropy_in_bounded_memory():
    with LargestTensor() as largest:
        found = metrics.mutual_information(*posteriors(10_000, 32, spread=2))
    assert found == pytest.approx(math.log(10_000), abs=0.15)
    assert 2**20 < largest.bytes <= 32 * 2**20


def test_unshuffled_buckets_are_sorted_stably_and_lose_a_short_last_batch():
    buckets = LengthBuckets([3, 5, 3, 9, 1, 7, 2], 2, seed=0, shuffle=False, bucket_batches=2)
    assert [buckets.ids(step) for step in range(6)] == [[3, 1], [0, 2], [5, 6]] * 2


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(1, 8), st.integers(0, 3))
def test_an_epoch_takes_no_sample_twice_and_any_step_can_be_found_afresh(lengths, size, epoch):
    buckets = LengthBuckets(lengths, size, seed=1, bucket_batches=3)
    steps = range(epoch * buckets.per_epoch, (epoch + 1) * buckets.per_epoch)
    batches = [buckets.ids(step) for step in range(steps.stop)][steps.start :]
    taken = [index for batch in batches for index in batch]
    assert len(lengths) - size < len(taken) == len(set(taken))
    assert LengthBuckets(lengths, size, seed=1, bucket_batches=3).ids(steps[-1]) == batches[-1]


def test_shuffled_batches_differ_by_epoch_and_seed_and_hold_similar_lengths():
    lengths = np.random.default_rng(0).integers(1, 50, 2000)
    buckets = LengthBuckets(lengths, 10, seed=1)
    assert buckets.ids(200) != buckets.ids(0) != LengthBuckets(lengths, 10, seed=2).ids(0)
    assert max(np.ptp(lengths[buckets.ids(step)]) for step in range(200)) <= 2

"""What can be said of `train.device=xla` without torch_xla."""

import itertools
import math

import pytest
from train.small_recipes import Points

from runyard.base.errors import UserError
from runyard.recipes import recipe_class
from runyard.spec.settings import validate
from runyard.train.batches import Draw
from runyard.train.config import RecipeConfig
from runyard.train.device import xla
from runyard.train.parallel.layout import Layout


def passes(samples, size, devices):
    return Layout(devices=devices).passes(Draw("train", range(samples), range(samples), 0), size)


@pytest.mark.parametrize(
    ("samples", "size", "devices", "expected"),
    [(128, 1, 128, [128]), (128, 1, 32, [32] * 4), (100, 1, 128, [64, 32, 4]), (27, 7, 4, [24, 3])],
)
def test_a_pass_takes_a_micro_batch_for_each_device(samples, size, devices, expected):
    assert list(map(len, passes(samples, size, devices))) == expected


def test_every_sample_is_in_one_pass_and_no_device_gets_too_many():
    for samples, size, devices in itertools.product(range(30), (1, 2, 5), (1, 4, 6, 8)):
        draws = passes(samples, size, devices)
        assert [sample for draw in draws for sample in draw.ids] == list(range(samples))
        assert all(len(draw) // math.gcd(len(draw), devices) <= size for draw in draws)


@pytest.mark.parametrize("name", ["llm", "classifier", "optimus", "umt", "vilbert"])
def test_built_in_recipes_whose_shapes_vary_are_refused(name):
    with pytest.raises(UserError, match="vary in shape"):
        xla.check(RecipeConfig(), recipe_class(name))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"train": {"micro_batch_size": "auto"}}, "micro_batch_size"),
        ({"train": {"compile": True}}, "compile"),
        ({"train": {"weight_rounding": "stochastic", "precision": "bf16"}}, "weight_rounding"),
        ({"optim": {"first_moment": "bf16"}}, "first_moment"),
    ],
)
def test_a_setting_that_cannot_work_is_named(settings, named):
    xla.check(RecipeConfig(), Points)
    with pytest.raises(UserError, match=f"{named}.* does not work with train.device=xla"):
        xla.check(validate(RecipeConfig, settings), Points)


@pytest.mark.slow
def test_the_refusal_comes_before_any_run_is_made(runyard):
    assert "use parallel.shard=true" in runyard.refuses(
        "run", "gpt2-tiny", "train.device=xla", "parallel.stages=[1,1]"
    )
    assert not runyard.run_folders()

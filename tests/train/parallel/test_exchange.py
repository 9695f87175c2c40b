"""Gradients leave during the backward pass, in few collectives, and no earlier step changes their sums."""

import pytest
from train.parallel.exchanges import Chains, Tangles
from train.parallel.test_layouts import (  # noqa: F401
    POINTS,
    SHARDED,
    TWO,
    assert_same,
    new_run,
    pool,
)
from train.training import ending

pytestmark = pytest.mark.slow


def calls_of(run):
    attempt, recipe = run.next_attempt(), f"{run.recipe.__module__}:{run.recipe.__name__}"
    function = "train.parallel.exchanges:collectives"
    return run.pool.call(2, attempt.path / "meeting", function, attempt.folder, recipe)


def test_buckets_leave_during_the_last_backward_pass_and_one_collective_blocks(new_run):  # noqa: F811
    first, second = calls_of(new_run({**POINTS, **TWO}, Chains))
    counts, bucket, news, losses = "start all_gather", "start all_reduce", "all_reduce", "start all_reduce"
    assert second == [counts, *[bucket] * 3, "last gradient", bucket, news, losses]
    assert first == [counts, "last gradient", *second[1:]]  # it has one pass more


@pytest.mark.parametrize(
    ("layout", "own"),
    [(SHARDED, []), ({"parallel.stages": [2, 1]}, ["all_reduce"])],
    ids=["shards", "stages"],
)
def test_a_divided_model_adds_only_its_norm_and_its_tied_weights(new_run, layout, own):  # noqa: F811
    expected = ["start all_gather", "all_reduce", *own, "start all_reduce", "all_reduce"]
    assert calls_of(new_run(layout)) == [expected] * 2


def test_three_replicas_of_a_tangled_model_train_as_one_and_resume_to_the_same_bits(new_run):  # noqa: F811
    settings = {**POINTS, "optim.lr": 1e-3, "train.micro_batch_size": 1, "train.steps": 5}
    unbroken, broken = (new_run({**settings, "parallel.data": 3}, Tangles) for _ in range(2))
    assert_same(unbroken.train(), new_run(settings, Tangles, here=True).train())
    assert unbroken.reports[0] == unbroken.reports[1] == unbroken.reports[2]
    for step in (1, 2, 3, None):
        broken.train(stop_at=step)
    assert ending(broken.run) == ending(unbroken.run)


def test_a_stage_loads_only_its_own_layers(new_run, pool):  # noqa: F811
    attempt = new_run({}, here=True).train(stop_at=1).next_attempt({"parallel.stages": [2, 1]})
    function = "train.parallel.exchanges:loaded_blocks"
    assert pool.call(2, attempt.path / "meeting", function, attempt.folder) == [2, 1]

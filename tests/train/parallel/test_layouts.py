"""Replicas, shards and pipeline stages change speed and memory only. Every rank here is a real process."""

import pytest
import torch
from recipes.dalle import tiny_dalle
from recipes.optimus import tiny_vae
from recipes.umt import toy
from recipes.vilbert import toy as tiny_vilbert
from train.rank_pool import OnRanks, RankPool
from train.small_recipes import (
    Adapters,
    EachRankItsBlock,
    MovedShards,
    Narrow,
    Normed,
    OnePoint,
    Points,
    RareBranch,
    RareBranchInHalf,
    SelfTaught,
)
from train.test_recipe_interface import PLAIN_SGD, Uneven
from train.training import GPT2, TINY, InProcess, changed, ending, prose, tensors_of, untimed, weights_of

from runyard.recipes import recipe_class
from runyard.store import checkpoints
from runyard.store.samples import samples
from runyard.train.weights.source import OPTIMIZER, Source

pytestmark = pytest.mark.slow

TWO = {"parallel.data": 2}
SHARDED = {"parallel.data": 2, "parallel.shard": True}
THREE_SHARDS = {"parallel.data": 3, "parallel.shard": True}
STAGES = {"parallel.stages": [0, 2, 1]}
STAGES_TWICE = {"parallel.stages": [2, 1], "parallel.data": 2}
ALL_THREE = {**STAGES_TWICE, "parallel.shard": True}
ALONE = {"parallel.data": 1, "parallel.shard": False, "parallel.stages": None}

# Adam's step is the sign of a tiny gradient, and so of its rounding error, unless epsilon is larger.
STEADY = {"train.precision": "fp32", "train.log_every": 1, "optim.epsilon": 1e-4}
GPT = {
    **STEADY,
    "model.layers": 3,
    "model.dropout": 0.0,
    "train.steps": 4,
    "train.batch_size": 7,  # so that replicas differ in their samples and in their passes
    "train.micro_batch_size": 3,
    "optim.warmup_steps": 0,
    "optim.clip": 0.5,
}


@pytest.fixture(scope="module")
def pool():
    yield (pool := RankPool())
    pool.close()


@pytest.fixture
def new_run(pool, tmp_path, monkeypatch):
    """Makes runs that train on the pool's ranks, or with `here` in this process."""
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(prose())

    def make(changes, recipe=GPT2, base=None, here=False):
        base = base or (changed(TINY, {"data.train": "book.txt", **GPT}) if recipe is GPT2 else {})
        arguments = tmp_path / "runs", recipe, changed(base, changes)
        return InProcess(*arguments) if here else OnRanks(pool, *arguments)

    return make


def assert_same(run, expected, tolerance=1e-5):
    rows, wanted = untimed(run.run), untimed(expected.run)
    assert rows == [pytest.approx(row, rel=10 * tolerance, abs=tolerance) for row in wanted]
    torch.testing.assert_close(weights_of(run.run), weights_of(expected.run), rtol=0, atol=tolerance)
    moments, wanted = (tensors_of(each.run, OPTIMIZER) for each in (run, expected))
    torch.testing.assert_close(moments, wanted, rtol=100 * tolerance, atol=tolerance)


def assert_like_one_process(new_run, layouts, settings, *recipe, **tolerance):
    expected = new_run(settings, *recipe, here=True).train()
    for layout in layouts:
        assert_same(new_run({**settings, **layout}, *recipe).train(), expected, **tolerance)


@pytest.mark.parametrize(
    "layout",
    [TWO, SHARDED, THREE_SHARDS, STAGES, {"parallel.stages": [2, 0, 1, 0]}, STAGES_TWICE, ALL_THREE],
    ids=str,
)
def test_gpt2_with_tied_weights_trains_as_on_one_process(new_run, layout):
    assert_like_one_process(new_run, [layout], {})


@pytest.mark.parametrize(
    "settings",
    [
        {"optim.name": "sgd", "optim.momentum": 0.9, "train.activation_checkpointing": True},
        {"optim.name": "muon", "model.bias": False},
        {"optim.name": "adafactor", "optim.beta1": 0.5, "model.bias": False},
        {"optim.name": "adam", "optim.epsilon_style": "tensorflow", "model.tie_embeddings": False},
        {"model.freeze_embeddings": True, "train.micro_batch_size": "auto"},
    ],
    ids=str,
)
def test_each_optimizer_and_setting_works_in_shards_and_stages(new_run, settings):
    assert_like_one_process(new_run, [THREE_SHARDS, STAGES, ALL_THREE], settings)


def test_dalle_trains_as_on_one_process(new_run, tmp_path):
    config = tiny_dalle.tiny_config(tmp_path, {**STEADY, "train.steps": 3, "train.previews": False})
    layouts = [TWO, SHARDED, {"parallel.stages": [0, 2, 1, 1]}, {**TWO, "parallel.stages": [0, 4]}]
    assert_like_one_process(new_run, layouts, {}, recipe_class("dalle"), config)


def test_vilbert_trains_as_on_one_process(new_run, tmp_path):
    config = tiny_vilbert.tiny_config(tmp_path, {**STEADY, "train.steps": 3, "model.dropout": 0.0})
    assert_like_one_process(new_run, [TWO, SHARDED], {}, recipe_class("vilbert"), config)


def test_optimus_trains_as_on_one_process(new_run, tmp_path):
    config = tiny_vae.tiny_config(tmp_path, {**STEADY, "train.steps": 4, "model.dropout": 0.0})
    assert_like_one_process(new_run, [TWO, SHARDED], {}, recipe_class("optimus"), config)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.private_encoder_layers": 1, "objectives.pivot.temperature": 1.0},
        {
            "optim.encoder": "adam_inverse_sqrt,warmup_updates=5,eps=0.001",
            "optim.name": "muon",
            "objectives.pivot.update_encoder": False,
        },
    ],
    ids=str,
)
def test_umt_back_translates_as_on_one_process(new_run, tmp_path, settings):
    toy.write_corpus(tmp_path)
    config = toy.tiny_config({**STEADY, "train.steps": 2, **settings})
    assert_like_one_process(new_run, [TWO, SHARDED], {}, recipe_class("umt"), config, tolerance=5e-5)


POINTS = {**STEADY, "train.steps": 4, "train.batch_size": 5, "train.micro_batch_size": 2, "optim.lr": 0.05}


@pytest.mark.parametrize("recipe", [Points, SelfTaught, RareBranch, Adapters, Narrow])
def test_a_users_recipe_trains_as_on_one_process(new_run, recipe):
    assert_like_one_process(new_run, [TWO, THREE_SHARDS], POINTS, recipe)


def test_shards_that_get_new_storage_are_still_trained_and_saved(new_run):
    assert_like_one_process(new_run, [SHARDED], {**POINTS, "train.micro_batch_size": 3}, MovedShards)


def test_a_weight_that_only_some_passes_reach_is_sharded_in_bf16_too(new_run):
    settings = {**POINTS, "train.precision": "bf16", "train.micro_batch_size": 1}
    assert_like_one_process(new_run, [SHARDED], settings, RareBranchInHalf, tolerance=1e-3)


def test_previews_are_those_of_one_process(new_run):
    runs = new_run(POINTS, Points, here=True), new_run({**POINTS, **SHARDED}, Points)
    alone, sharded = (
        [(each.step, each.path.read_text()) for each in samples(run.train().run)] for run in runs
    )
    assert alone == sharded != []


def test_samples_of_4_and_60_tokens_weigh_on_two_ranks_as_in_one_batch(new_run):
    settings = {**PLAIN_SGD, "train.batch_size": 2, "train.steps": 1}
    assert_like_one_process(new_run, [TWO, SHARDED], settings, Uneven, tolerance=1e-6)


@pytest.mark.parametrize(("recipe", "batch"), [(Points, 3), (OnePoint, 2)])
def test_ranks_with_unequal_work_or_none_end_with_the_same_weights(new_run, recipe, batch):
    settings = {**POINTS, "train.batch_size": batch, "train.micro_batch_size": 1}
    first, second = new_run({**settings, **TWO}, recipe).train().reports
    assert first == second
    assert_like_one_process(new_run, [TWO, SHARDED], settings, recipe)


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_eleven_samples_are_evaluated_once_each_on_any_number_of_ranks(new_run, micro_batch):
    settings = {**STEADY, "train.steps": 0, "train.micro_batch_size": micro_batch}
    (expected,) = untimed(new_run({**settings, "train.micro_batch_size": 11}, Points, here=True).train().run)
    assert 0 < expected["valid/accuracy"] < 1
    for ranks in (1, 2, 3):
        (row,) = untimed(new_run({**settings, "parallel.data": ranks}, Points).train().run)
        assert (row["valid/count"], row["valid/accuracy"]) == (11, expected["valid/accuracy"])
        assert row["valid/loss"] == pytest.approx(expected["valid/loss"], abs=1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adafactor"])
def test_a_run_goes_on_from_any_layout_to_any_other(new_run, optimizer):
    settings = {"optim.name": optimizer, "model.bias": False, "train.steps": 7}
    run = new_run(settings)
    for step, layout in enumerate([SHARDED, ALONE, THREE_SHARDS, TWO, {"parallel.data": 3}, STAGES], 1):
        reports = run.train({**ALONE, **layout}, stop_at=step).reports
        assert {report["step"] for report in reports} == {step}
    assert_same(run.train(ALL_THREE), new_run(settings, here=True).train())
    assert (
        "layout changed from 2 sharded replicas to one process at step 1"
        in run.run.latest().training().inexact
    )


ROUNDED = {"train.precision": "fp16", "train.weight_rounding": "stochastic", "optim.first_moment": "fp16"}


@pytest.mark.parametrize(
    "settings",
    [
        {**TWO, "train.precision": "bf16"},
        {**SHARDED, "train.precision": "bf16", "optim.name": "muon"},
        {**STAGES_TWICE, **ROUNDED},
        {**ALL_THREE, **ROUNDED, "optim.name": "adafactor"},
    ],
    ids=str,
)
def test_a_stop_that_one_rank_hears_leaves_no_trace(new_run, settings):
    settings = {"model.dropout": 0.2, "train.eval_every": 2, **settings}
    unbroken = new_run(settings).train()
    assert ending(new_run(settings).train(stop_at=1).train(stop_at=2).train().run) == ending(unbroken.run)
    losses = [row["train/loss"] for row in untimed(unbroken.run)]
    plain = new_run({"optim.name": settings.get("optim.name", "adamw")}, here=True).train()
    assert losses == pytest.approx([row["train/loss"] for row in untimed(plain.run)], abs=0.1)


def test_copies_of_a_stochastically_rounded_weight_stay_equal(new_run):
    reports = new_run({**STAGES_TWICE, **ROUNDED}).train().reports
    assert (reports[0], reports[2]) == (reports[1], reports[3])
    assert len({report["digests"]["embed.tokens.weight"] for report in reports}) == 1


def test_running_statistics_are_shared_and_resume_exactly(new_run):
    settings = {**POINTS, **TWO, "train.batch_size": 8}
    unbroken = new_run(settings, Normed).train()
    assert unbroken.reports[0] == unbroken.reports[1]
    assert ending(new_run(settings, Normed).train(stop_at=2).train().run) == ending(unbroken.run)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_each_of_two_shards_holds_and_writes_about_half(new_run, optimizer, tmp_path):
    whole, sharded = (new_run({"optim.name": optimizer, **layout}).train() for layout in (TWO, SHARDED))
    assert max(report["bytes"] for report in sharded.reports) < 0.55 * whole.reports[0]["bytes"]
    source = Source.of(checkpoints.choose(sharded.run, "last"))
    for files in (source.weight_files(), source.tensor_files(OPTIMIZER)):
        first, second = (file.stat().st_size for file in files)
        assert first == pytest.approx(second, rel=0.2)


@pytest.mark.parametrize("layout", [TWO, SHARDED], ids=str)
def test_gradients_are_exchanged_once_however_many_passes_there_are(new_run, pool, layout):
    attempt = new_run({**layout, "train.micro_batch_size": 1}).next_attempt()
    found = pool.call(2, attempt.path / "meeting", "train.rank_pool:summed_elements", attempt.folder, "gpt2")
    parameters = sum(weight.numel() for weight in weights_of(new_run({}, here=True).train().run).values())
    assert found == pytest.approx([parameters] * 2, rel=0.02)


def test_an_export_of_shards_is_one_file_of_weights(new_run, tmp_path):
    run = new_run({**POINTS, **SHARDED}, Points).train()
    (folder := tmp_path / "export").mkdir()
    Points(Points.Config()).export(Source.of(checkpoints.choose(run.run, "last")), folder)
    assert sorted(file.name for file in folder.iterdir()) == ["assets.json", "model.safetensors"]
    settings = {**POINTS, "train.steps": 0, "train.init_from": str(folder)}
    (row,) = untimed(new_run(settings, Points, here=True).train().run)
    assert row["valid/loss"] == pytest.approx(untimed(run.run)[-1]["valid/loss"])


def test_shards_that_call_different_blocks_fail_the_run(new_run):
    """It comes last, since a failure ends the pool's processes."""
    with pytest.raises(AssertionError, match="UserError: the replicas called different blocks"):
        new_run({**POINTS, **SHARDED}, EachRankItsBlock).train()


@pytest.mark.parametrize(("recipe", "dtype"), [("Whole", torch.bfloat16), ("OnItsBase", torch.float32)])
def test_a_model_of_transformers_trains_and_generates_in_shards(new_run, tmp_path, recipe, dtype):
    from train import pretrained_recipes

    base, recipe = (
        pretrained_recipes.save_base(tmp_path / "base", dtype=dtype),
        getattr(pretrained_recipes, recipe),
    )
    settings = {**STEADY, "train.steps": 3, "train.batch_size": 4, "data.train": base}
    expected = new_run(settings, recipe, here=True).train()
    run = new_run({**settings, **SHARDED, "train.activation_checkpointing": True}, recipe)
    assert_same(run.train(stop_at=1).train(), expected)
    [found], [wanted] = (samples(each.run) for each in (run, expected))
    assert found.path.read_text() == wanted.path.read_text()


def test_shards_are_evaluated_with_one_block_whole_at_a_time(new_run, tmp_path):
    from train.pretrained_recipes import Watched, save_base

    settings = {
        **SHARDED,
        "train.steps": 1,
        "train.batch_size": 4,
        "data.train": save_base(tmp_path / "base"),
    }
    assert untimed(new_run(settings, Watched).train().run)[-1]["valid/whole_blocks"] == 1


@pytest.mark.slow
def test_both_ends_of_a_pipelines_link_make_the_same_calls_in_the_same_order(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path))
    counts = [0, 1, 2, 3, 6]
    stages = pool.call(3, tmp_path / "meeting", "train.rank_pool:pipeline_calls", counts)

    def on_link(batches, peer, onward):
        own = [batch for batch in batches if batch[0][1] == peer]
        return [sorted((call == onward, size) for call, _, size in batch) for batch in own]

    for at, passes in enumerate(counts):
        for stage in (0, 1):
            earlier = on_link(stages[stage][at], stage + 1, "isend")
            assert earlier == on_link(stages[stage + 1][at], stage, "irecv")
            assert sum(map(len, earlier)) == 2 * passes

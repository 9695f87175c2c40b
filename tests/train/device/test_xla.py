"""Training on four XLA devices gives the results of one CPU process, with the work and the state divided."""

import pytest
import torch
import torch.nn.functional as F
from recipes.dalle import tiny_dalle
from train.device.on_xla import MARKS, Awkward, shards
from train.rank_pool import RankPool
from train.small_recipes import Points
from train.training import GPT2, ending, tensors_of, untimed, weights_of

from runyard.recipes import recipe_class
from runyard.train.device import xla
from runyard.train.device.xla_operators import replace_operators
from runyard.train.engine.attempt import TrainingAttempt
from runyard.train.weights.source import OPTIMIZER

pytestmark = MARKS

REPLICAS = {"train.device": "xla", "parallel.shard": False}
SHARDS = {"train.device": "xla", "parallel.shard": True}
# Adam's step is the sign of a tiny gradient, and so of its rounding error, unless epsilon is larger.
STEADY = {"train.precision": "fp32", "train.log_every": 1, "optim.epsilon": 1e-4}
GPT = {
    **STEADY,
    "model.dropout": 0.0,
    "train.steps": 9,
    "train.batch_size": 8,  # two passes, with a sample on each device
    "train.micro_batch_size": 1,
    "train.eval_every": 3,
    "train.checkpoint_every": 3,
    "optim.warmup_steps": 2,
    "optim.clip": 0.5,
}
MODERN = {"model.positions": "rotary", "model.norm": "rms", "model.qk_norm": True, "model.token_shift": True}
WITH_DROPOUT = {**GPT, **MODERN, "model.dropout": 0.2, "train.steps": 6, "train.precision": "bf16"}


@pytest.fixture(autouse=True)
def _before_any_backward_pass():
    """Autograd counts the devices only once."""
    xla.activate()


def results(run):
    return [{name: row[name] for name in row if not name.startswith("xla/")} for row in untimed(run.run)]


def previews(run):
    return [file.read_text() for file in sorted(run.run.path.glob("*/samples/*"))]


def last_files(run):
    return ending(run.run)[0]


def assert_same(run, expected):
    assert results(run) == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in results(expected)]
    torch.testing.assert_close(weights_of(run.run), weights_of(expected.run), rtol=0, atol=2e-5)
    moments, wanted = (tensors_of(each.run, OPTIMIZER) for each in (run, expected))
    torch.testing.assert_close(moments, wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (REPLICAS, {}),
        (SHARDS, {"model.ngrams": 4, "model.ngram_rows": 50}),
        (SHARDS, {"train.batch_size": 7, "optim.name": "adam", "optim.epsilon_style": "tensorflow"}),
        (SHARDS, {"optim.name": "muon", "model.bias": False, "train.micro_batch_size": None, **MODERN}),
        (
            SHARDS,
            {
                **{"optim.name": "adafactor", "model.bias": False, "train.batch_size": 4},
                **{"train.activation_checkpointing": True, "model.freeze_embeddings": True},
            },
        ),
    ],
    ids=["replicas", "shards", "uneven batch", "muon", "recomputed"],
)
def test_results_are_those_of_one_process_and_compiling_ends(new_run, layout, settings):
    expected, run = new_run(GPT | settings).train(), new_run(GPT | settings | layout).train()
    assert_same(run, expected)
    compiled = [row["xla/compilations"] for row in untimed(run.run) if "xla/compilations" in row]
    assert 0 < compiled[3] == compiled[8], compiled  # a second evaluation and save lie between
    assert len(previews(run)) == 3 and previews(run) == previews(expected)


@pytest.mark.parametrize(("layout", "parts"), [(REPLICAS, 1), (SHARDS, 4)], ids=["replicas", "shards"])
def test_each_device_holds_its_samples_and_its_share_of_the_state(new_run, layout, parts):
    run = new_run(WITH_DROPOUT | layout).train(stop_at=1)
    trainer = TrainingAttempt(run.next_attempt(), GPT2).trainer
    inputs, gradients = [], []

    def held(tensors):
        found = [[shard.numel() / tensor.numel() for shard in shards(tensor)] for tensor in tensors]
        assert len(found) >= len(trainer.weights.trained)
        return {tuple(shares) for shares in found}

    def moments():
        states = trainer.optimizer.state.values()
        return [state[name] for state in states for name in ("exp_avg", "exp_avg_sq")]

    def note_gradients(*arguments):
        gradients.append(held([weight.grad for weight in trainer.weights.trained.values()]))
        return clip(*arguments)

    expected = {(1 / parts,) * 4}
    assert held(moments()) == expected  # as they were restored
    clip, trainer.gradients.clip = trainer.gradients.clip, note_gradients
    trainer.model.register_forward_pre_hook(
        lambda _model, _args, kwargs: inputs.extend(shards(kwargs["tokens"])), with_kwargs=True
    )
    trainer.step(1, 0.01)
    tokens = trainer.recipe.batch(trainer.recipe.draw("train", 1), trainer.model).inputs["tokens"]
    assert [shard.tolist() for shard in inputs] == [[row] for row in tokens.tolist()]
    assert gradients == [expected]
    assert held(moments()) == held(trainer.weights.trained.values()) == expected
    assert held(trainer.model.parameters()) == expected  # the 16-bit copies


@pytest.mark.parametrize("layout", [REPLICAS, SHARDS], ids=["replicas", "shards"])
def test_with_dropout_a_resumed_run_has_the_same_bits(new_run, layout):
    unbroken = new_run(WITH_DROPOUT | layout).train()
    resumed = new_run(WITH_DROPOUT | layout).train(stop_at=1).train(stop_at=4).train()
    assert last_files(resumed) == last_files(unbroken)
    assert results(resumed) == results(unbroken)


def test_a_recomputed_block_drops_the_same_units(new_run):
    settings = GPT | SHARDS | {"model.dropout": 0.2, "train.batch_size": 4, "train.steps": 3}
    assert_same(
        new_run(settings | {"train.activation_checkpointing": True}).train(), new_run(settings).train()
    )


def test_dropout_keeps_its_share_and_differs_between_rows_calls_and_seeds():
    replace_operators()

    def masks(seed):
        xla.seed(seed)
        return torch.stack([F.dropout(torch.ones(4, 100, 100, device="xla"), 0.25) for _ in range(2)]).cpu()

    first = masks(0)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert torch.equal(first, masks(0))
    both = torch.cat([first, masks(1)])
    assert both.flatten(0, 1).mean((1, 2)).tolist() == pytest.approx([1] * 16, abs=0.025)
    neighbours = [both, *(both.roll(1, dimension) for dimension in range(4))]
    correlations = torch.corrcoef(torch.stack(neighbours).flatten(1)) - torch.eye(5)
    assert correlations.abs().max() < 0.01


def test_checkpoints_move_to_and_from_a_cpu(new_run):
    moved = new_run(GPT).train(stop_at=2).train(SHARDS, stop_at=4).train(REPLICAS, stop_at=7)
    assert_same(moved.train({"train.device": "cpu"}), new_run(GPT).train())


def test_a_users_recipe_with_ties_buffers_and_changing_shapes(new_run):
    settings = STEADY | {"train.steps": 4, "train.batch_size": 8, "optim.lr": 0.01}
    assert_same(new_run(settings | SHARDS, Awkward).train(), new_run(settings, Awkward).train())


def test_a_users_recipe_runs_under_autocast_as_it_would_by_default_on_a_tpu(new_run):
    settings = STEADY | SHARDS | {"train.steps": 2, "train.batch_size": 8}
    half, full = (
        results(new_run(settings | {"train.precision": kind}, Points).train()) for kind in ("bf16", "fp32")
    )
    assert half != full and half == [pytest.approx(row, rel=0.03) for row in full]


@pytest.mark.parametrize("name", ["dalle", "image_tokenizer"])
def test_the_picture_recipes_train_as_on_one_process(new_run, tmp_path, name):
    settings = STEADY | {"train.steps": 2, "train.batch_size": 4, "data.shapes": 40, "data.image_size": 32}
    if name == "dalle":
        settings = tiny_dalle.tiny_config(tmp_path, {"model.layers": 1}) | settings
    else:
        settings |= {"model": {"patch": 8, "codes": 32, "width": 8, "layers": 1}}
    recipe = recipe_class(name)
    assert_same(new_run(settings | SHARDS, recipe).train(), new_run(settings, recipe).train())


def test_two_hosts_run_the_same_programs_and_stop_together(new_run):
    """The CPU runtime cannot join processes, so each computes all that a pod's hosts would share."""
    settings = GPT | SHARDS | {"train.steps": 4, "train.batch_size": 4}
    run, pool = new_run(settings), RankPool()
    try:
        for stop_at in (2, None):
            attempt = run.next_attempt()
            function = "train.device.on_xla:train_as_host"
            first, second = pool.call(2, attempt.path / "meeting", function, attempt.folder, stop_at)
            assert (
                first == second
                and first["programs"]
                and (stop_at or 4) <= first["step"] <= (stop_at or 3) + 1
            )
    finally:
        pool.close()
    alone = new_run(settings).train()
    assert last_files(run) == last_files(alone)
    assert results(run) == results(alone)

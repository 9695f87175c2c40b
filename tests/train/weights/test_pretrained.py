"""Own recipes around a model of `transformers`: its blocks, and checkpoints without its frozen weights."""

import json
import shutil

import pytest
import torch
from train.training import ending, untimed, weights_of

from runyard.base.errors import UserError
from runyard.store import checkpoints
from runyard.train.device.activation_checkpointing import blocks_of
from runyard.train.weights.files import read_tensors
from runyard.train.weights.source import BASES, WEIGHTS, Source

pytestmark = pytest.mark.slow

SETTINGS = {"train.steps": 4, "train.batch_size": 4, "train.precision": "fp32", "optim.lr": 0.01}
COMMIT = "c0ffee" * 6 + "0123"


@pytest.fixture
def recipes():
    from train import pretrained_recipes

    return pretrained_recipes


@pytest.fixture
def settings(recipes, tmp_path):
    return {**SETTINGS, "data.train": recipes.save_base(tmp_path / "base")}


def last(run):
    return Source.of(checkpoints.choose(run.run, "last"))


def test_recomputed_blocks_of_a_model_that_caches_keys_give_the_same_training(new_run, recipes, settings):
    plain = new_run(settings, recipes.Whole).train()
    model = plain.training.trainer.model
    assert blocks_of(model) == set(model.body.model.layers)
    recomputed = new_run({**settings, "train.activation_checkpointing": True}, recipes.Whole).train()
    torch.testing.assert_close(weights_of(recomputed.run), weights_of(plain.run))


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32)])
def test_a_checkpoint_leaves_out_only_what_the_base_holds(new_run, recipes, tmp_path, kind, dtype):
    settings = {**SETTINGS, "data.train": recipes.save_base(tmp_path / "base", kind, dtype=dtype)}
    run, full = (new_run(settings, recipe).train() for recipe in (recipes.OnItsBase, recipes.OnlyNorms))
    assert {name for name in weights_of(run.run) if "layernorm" not in name} == {"noise.weight"}
    assert ending(new_run(settings, recipes.OnItsBase).train(stop_at=2).train().run) == ending(run.run)
    (export := tmp_path / "export").mkdir()
    run.training.recipe.export(last(run), export)
    assert not (export / BASES).exists()
    torch.testing.assert_close(dict(read_tensors([export / WEIGHTS])), weights_of(full.run), rtol=0, atol=0)


def test_a_model_from_the_hub_is_named_by_its_commit_unasked(new_run, recipes, tmp_path, monkeypatch):
    import huggingface_hub.constants

    repository = tmp_path / "hub/models--some--model"
    recipes.save_base(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    run = new_run({**SETTINGS, "data.train": "some/model"}, recipes.OnlyNorms).train(stop_at=2).train()
    [base] = json.loads(last(run).file(BASES).read_text())
    assert base["model"] == f"some/model@{COMMIT}"
    assert "body.model.embed_tokens.weight" in base["weights"].keys() - weights_of(run.run).keys()


def test_a_frozen_weight_that_changes_without_gradients_is_saved(new_run, recipes, settings):
    run = new_run(settings, recipes.Drifting).train()
    assert [name for name in weights_of(run.run) if "proj" in name] == [
        "body.model.layers.0.mlp.up_proj.weight"
    ]
    assert untimed(new_run(settings, recipes.Drifting).train(stop_at=2).train().run) == untimed(run.run)


def test_a_checkpoint_refuses_another_base(new_run, recipes, settings):
    run = new_run(settings, recipes.OnItsBase).train(stop_at=2)
    shutil.rmtree(settings["data.train"])
    recipes.save_base(settings["data.train"], seed=1)
    with pytest.raises(UserError, match=r"trained on the frozen weights of .*base holds other weights now"):
        run.train()


def test_a_base_that_is_deleted_during_training_is_saved_instead(new_run, recipes, settings):
    class Deleting(recipes.OnItsBase):
        def batch(self, draw, model):
            shutil.rmtree(settings["data.train"], ignore_errors=True)
            return super().batch(draw, model)

    run = new_run(settings, Deleting).train()
    assert last(run).file(BASES) is None
    assert "body.model.embed_tokens.weight" in weights_of(run.run)

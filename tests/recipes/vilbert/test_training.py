"""Exact resume, results that do not depend on how a batch is cut, learning, and what a run leaves."""

import json

import pytest
import torch
from recipes.vilbert.toy import paint, tiny_config, write_lines
from train.training import InProcess, ending, untimed, weights_of

from runyard.base.errors import UserError
from runyard.recipes.vilbert.output import allennlp_metrics
from runyard.recipes.vilbert.recipe import VilbertRecipe
from runyard.store import checkpoints
from runyard.store.samples import samples
from runyard.train.weights.files import read_tensors

RESULTS = ("loss", "precision", "recall", "fscore", "vqa_score")


@pytest.fixture
def new_run(tmp_path):
    return lambda changes=None: InProcess(tmp_path / "home", VilbertRecipe, tiny_config(tmp_path, changes))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resumed_run_ends_with_the_same_bits(new_run, precision):
    settings = {"train.micro_batch_size": 4, "train.eval_every": "epoch", "train.precision": precision}
    unbroken = ending(new_run(settings).train().run)
    assert ending(new_run(settings).train(stop_at=3).train(stop_at=8).train().run) == unbroken
    assert ending(new_run({**settings, "train.seed": 1}).train().run)[0] != unbroken[0]


def test_micro_batches_and_recomputing_change_only_rounding(new_run):
    settings = {"model.dropout": 0, "optim.name": "sgd", "train.steps": 4}
    whole = new_run(settings).train().run
    cut = (
        new_run({**settings, "train.micro_batch_size": 4, "train.activation_checkpointing": True}).train().run
    )
    torch.testing.assert_close(weights_of(cut), weights_of(whole), atol=1e-6, rtol=1e-5)
    assert untimed(cut)[-1] == pytest.approx(untimed(whole)[-1], rel=1e-5)


def test_a_groups_rate_is_a_multiple_of_the_base_and_the_first_update_is_not_idle(new_run):
    settings = {"optim.name": "sgd", "optim.warmup_steps": 4, "optim.first_update": 1, "train.steps": 1}
    start = weights_of(new_run({**settings, "optim.lr": 0}).train().run)
    plain = weights_of(run := new_run({**settings, "optim.lr": 4}).train().run)
    groups = [{"patterns": ["^t_pooler"], "lr_multiple": 0.1}]
    slowed = weights_of(new_run({**settings, "optim.lr": 4, "optim.groups": groups}).train().run)
    assert untimed(run)[0]["lr"] == 1
    for name, multiple in (("t_pooler.weight", 0.1), ("v_pooler.weight", 1)):
        assert (plain[name] - start[name]).abs().max() > 1e-3
        torch.testing.assert_close(slowed[name] - start[name], multiple * (plain[name] - start[name]))


@pytest.mark.slow
def test_it_learns_from_the_pictures_and_leaves_allennlps_output(new_run):
    settings = {"model.layers": 1, "model.dropout": 0, "train.steps": 80, "train.batch_size": 16}
    run = new_run({**settings, "data.valid_fraction": 0.25, "train.eval_every": 20}).train().run
    last = untimed(run)[-1]
    assert [last[f"valid/accuracy{kind}"] for kind in ("", "_other", "_yes_no")] == [100] * 3
    assert "What colour is it?  red (" in samples(run)[-1].path.read_text()
    best, metrics = checkpoints.best(run), json.loads((run.output_dir / "metrics.json").read_text())
    assert metrics.keys() >= {
        *(f"{prefix}_{name}" for prefix in ("training", "validation", "best_validation") for name in RESULTS),
        *("best_epoch", "epoch", "training_start_epoch", "training_epochs", "training_duration"),
        *("training_worker_0_memory_MB", "peak_worker_0_memory_MB"),
    }
    assert (
        best.step < 80 and metrics["validation_loss"] == last["valid/loss"] != metrics["best_validation_loss"]
    )
    torch.testing.assert_close(
        dict(read_tensors([run.output_dir / "best/model.safetensors"])), weights_of(run, "best")
    )
    assert json.loads((run.output_dir / "config.json").read_text())["train"]["steps"] == 80
    start = {
        "train.init_from": str(run.output_dir / "best"),
        "train.steps": 0,
        "data.valid_fraction": 0.9,
    }
    blind = new_run({**settings, **start, "eval.shuffle_images": True}).train().run
    assert untimed(blind)[-1]["valid/accuracy"] < 68


def test_allennlps_keys_follow_its_epochs():
    counts = {
        "train/vqa_score": 0.5,
        "train/true_positives": 3,
        "train/false_positives": 1,
        "train/false_negatives": 3,
    }
    rows = [
        {
            "step": step,
            "train/loss": step,
            **counts,
            **{f"valid/{name}": step for name in (*RESULTS, "accuracy")},
        }
        for step in (5, 10, 15, 20, 25, 30)
    ]
    found = allennlp_metrics(rows, best_step=20, step=30, steps_per_epoch=9.5)
    assert (found["epoch"], found["training_epochs"], found["best_epoch"]) == (2, 2, 1)
    assert (found["training_loss"], found["validation_fscore"], found["best_validation_fscore"]) == (
        27.5,
        30,
        20,
    )
    assert (found["training_precision"], found["training_recall"], found["training_fscore"]) == (
        0.75,
        0.5,
        0.6,
    )


def test_patience_ends_a_run_that_does_not_improve(new_run):
    run = new_run({"optim.lr": 0, "train.eval_every": 2, "train.patience": 3}).train()
    assert run.finished and untimed(run.run)[-1]["step"] == 8


def test_fine_tuning_adds_the_new_answers_and_keeps_the_old(new_run, tmp_path):
    first = new_run({"train.steps": 2}).train()
    paint(tmp_path / "new/a.png", 1)
    rows = [{"image": "a.png", "question": "What animal?", "answer": answer} for answer in ("zebra", "red")]
    start = {"train.init_from": first.run.folder, "data.train": write_lines(tmp_path / "new/a.jsonl", rows)}
    second = new_run({**start, "optim.lr": 0, "train.steps": 1, "model.width": None}).train()
    assert second.training.recipe.design.answers.spellings == [
        *first.training.recipe.design.answers.spellings,
        "zebra",
    ]
    assert torch.equal(
        weights_of(second.run)["classifier.weight"][:-1], weights_of(first.run)["classifier.weight"]
    )
    for key, value, derived in (
        ("model.image_layers", 3, r" model.image_coattention=\[1,2\]"),
        ("model.fusion", "sum", ""),
        ("data.patch_size", 8, ""),
    ):
        with pytest.raises(UserError, match=f"the settings have {key}={value}{derived}, but train.init_from"):
            new_run({**start, key: value}).train()

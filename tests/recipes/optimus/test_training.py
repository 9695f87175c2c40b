"""Reading sentences, exact resume, and results that do not depend on how a batch is cut."""

import pytest
import torch
from recipes.optimus.tiny_vae import prepared, sentences, tiny_config
from train.training import InProcess, ending, untimed, weights_of

from runyard.base.errors import UserError
from runyard.base.text import split_lines
from runyard.recipes.optimus.recipe import OptimusRecipe

CLEAN = "a dog runs .\nthe café is full\n"


@pytest.fixture
def new_run(tmp_path):
    return lambda changes=None: InProcess(tmp_path / "home", OptimusRecipe, tiny_config(tmp_path, changes))


def read_back(recipe, split="train"):
    stored, vocabulary = recipe.sentences[split].decoder, recipe.stacks.decoder_vocabulary
    return [vocabulary.decode(stored.padded([index])[0][0].tolist()) for index in range(recipe.size(split))]


@pytest.mark.parametrize(
    ("content", "changes"),
    [
        (CLEAN.encode(), {}),
        (CLEAN.strip().replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (CLEAN.replace("\n", "\r").encode("utf-16"), {}),
        (CLEAN.encode("cp1252"), {"data.encoding": "cp1252"}),
        ("\n a  dog\truns .\u00a0\n \n\ufeffthe café is full \n".encode(), {}),
        ("1\ta dog runs .\n\n0\tthe café is full\n".encode(), {"data.labelled": True}),
    ],
)
def test_sentences_are_read_as_people_save_them(tmp_path, content, changes):
    recipe = prepared(tiny_config(tmp_path, {"data.valid_fraction": 0, **changes}, content))
    assert read_back(recipe) == CLEAN.splitlines()


def test_lines_may_span_the_pieces_that_a_file_is_read_in():
    assert list(split_lines(["a", "b\n\nc", "d", "\n", "e"])) == ["ab", "", "cd", "e"]


def test_dropped_lines_are_counted_and_reported(tmp_path, capsys):
    unbroken = "".join(map(chr, range(0x4E00, 0x5200)))
    text = f"one two three\n\n \none two three four\n{unbroken}\nfive\n"
    recipe = prepared(tiny_config(tmp_path, {"data.max_words": 3, "data.valid_fraction": 0}, text.encode()))
    assert read_back(recipe) == ["one two three", "five"]
    assert (
        "data.train: kept 2 of 6 lines; dropped 2 empty, 1 with more than 3 words (data.max_words), "
        "1 with more than the model's 512 tokens."
    ) in capsys.readouterr().err


def test_a_line_without_its_label_is_named(tmp_path):
    with pytest.raises(UserError, match=r"sentences\.txt:2: data\.labelled is on"):
        prepared(tiny_config(tmp_path, {"data.labelled": True}, b"1\tfine\nno label\n"))


def test_the_cache_follows_the_contents_and_the_settings(tmp_path):
    for text, limit, expected in [
        (b"a b\nc\n", 2, ["a b", "c"]),
        (b"a b\nc\n", 1, ["c"]),
        (b"a b\nd\n", 1, ["d"]),
    ]:
        changes = {"data.max_words": limit, "data.valid_fraction": 0}
        assert read_back(prepared(tiny_config(tmp_path, changes, text))) == expected


@pytest.mark.parametrize(("most", "held"), [(None, 4), (3, 3)])
def test_sentences_are_held_back_from_all_over_the_training_file_or_its_end(tmp_path, most, held):
    lines, settings = sentences().splitlines(), {"data.max_held_back_sentences": most}
    recipe = prepared(tiny_config(tmp_path, settings))
    assert sorted(read_back(recipe) + read_back(recipe, "valid")) == sorted(lines)
    sections = [lines[at * len(lines) // held : (at + 1) * len(lines) // held] for at in range(held)]
    assert all(line in section for line, section in zip(read_back(recipe, "valid"), sections, strict=True))
    recipe = prepared(tiny_config(tmp_path, settings | {"data.valid_from": "end"}))
    assert read_back(recipe) == sentences().splitlines()[:-held]
    assert read_back(recipe, "valid") == sentences().splitlines()[-held:]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_that_is_interrupted_ends_with_the_same_bits(new_run, precision):
    settings = {"train.precision": precision, "train.micro_batch_size": 4, "train.eval_every": 5}
    unbroken, broken = new_run(settings).train(), new_run(settings)
    for stop in (1, 5, 7, None):  # an epoch is six steps, and β rises from the fourth
        broken.train(stop_at=stop)
    assert ending(broken.run) == ending(unbroken.run)


@pytest.mark.slow
def test_micro_batches_change_neither_the_weights_nor_the_metrics(new_run):
    settings = {"model.dropout": 0, "optim.name": "sgd", "optim.lr": 0.1, "data.valid_fraction": 0.3}
    settings["model.dim_target_kl"] = 0.01
    whole, *others = (new_run({**settings, "train.micro_batch_size": size}).train().run for size in (6, 4, 1))
    last = untimed(whole)[-1]
    assert 0 < last["train/loss"] - last["train/nll"] < last["train/kl"]  # some dimensions are free, not all
    for other in others:
        torch.testing.assert_close(weights_of(other), weights_of(whole), rtol=1e-4, atol=1e-5)
        assert untimed(other) == [pytest.approx(row, rel=1e-4) for row in untimed(whole)]


def test_beta_is_laid_out_over_whole_epochs_and_the_logged_kl_is_plain(new_run):
    settings = {"train.steps": None, "train.epochs": 2, "train.batch_size": 7, "train.log_every": 1}
    rows = untimed(new_run({**settings, "model.ratio_zero": 0.5, "model.dim_target_kl": 99}).train().run)
    assert [row["train/beta"] for row in rows] == pytest.approx([0, 0, 0, 0, 0, 0, 0.4, 0.8, 1, 1])
    assert rows[-1]["train/loss"] == rows[-1]["train/nll"]
    assert rows[-1]["train/kl"] > 0.1


def test_a_schedule_that_falls_short_or_is_stretched_draws_a_warning(new_run, capsys):
    run = new_run({"train.steps": 8, "model.ratio_zero": 0.75, "model.ratio_increase": 0.5}).train()
    assert "β ends at 0.25, short of model.beta=1" in capsys.readouterr().err
    run.train({"train.steps": 9})
    assert "the schedule of β covered 8 steps, and now covers 9" in capsys.readouterr().err
    assert run.run.latest().training().inexact == ["schedule_steps changed from 8 to 9 at step 8"]


@pytest.mark.slow
def test_a_collapse_draws_a_warning_and_free_bits_prevent_it(new_run, capsys):
    settings = {"train.steps": 240, "train.batch_size": 12, "data.valid_fraction": 0.3, "model.layers": 1}
    settings |= {"model.beta": 20, "model.ratio_zero": 0, "model.ratio_increase": 0, "model.dropout": 0}
    settings |= {"optim.name": "muon", "optim.lr": 0.005}
    collapsed = untimed(new_run({**settings, "model.dim_target_kl": 0}).train().run)[-1]
    assert "the posterior has collapsed" in capsys.readouterr().err
    healthy = untimed(new_run({**settings, "model.dim_target_kl": 3}).train().run)[-1]
    assert "collapsed" not in capsys.readouterr().err
    assert collapsed["valid/kl"] < 0.1 < 2 < healthy["valid/kl"]

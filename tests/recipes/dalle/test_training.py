"""Both recipes in the trainer, in this process."""

import io
import shutil

import pytest
import torch
from PIL import Image
from recipes.dalle import taming
from recipes.dalle.tiny_dalle import prepared, tiny_config
from train.training import InProcess, changed, ending, untimed, weights_of

from runyard.base.errors import UserError
from runyard.data.pictures.shapes import HELD_OUT, USUAL, Prompt, arrange, shape_files
from runyard.recipes.dalle.eval_prompts import questions
from runyard.recipes.dalle.image_tokens import ImageTokens
from runyard.recipes.dalle.options import Drawing
from runyard.recipes.dalle.painter import Painter
from runyard.recipes.dalle.recipe import DalleRecipe
from runyard.recipes.image_tokenizer.recipe import ImageTokenizerRecipe, RoundTrip
from runyard.store import checkpoints
from runyard.store.samples import samples
from runyard.train.batches import Draw
from runyard.train.engine.trainer import initial_model
from runyard.train.setup import open_recipe


def train(folder, changes=None, **options):
    return InProcess(folder / "home", DalleRecipe, tiny_config(folder, changes)).train(**options)


def twenty_pictures(folder):
    """With two captions each."""
    (folder / "data").mkdir()
    for name, content in shape_files(20):
        (folder / "data" / name).write_bytes(content + b"some shapes" * name.endswith(".txt"))
    return folder / "data"


@pytest.mark.slow
def test_bad_pictures_stop_the_run_or_are_listed_and_a_resume_is_exact(tmp_path, capfd):
    data = twenty_pictures(tmp_path)
    Image.effect_noise((64, 64), 50).save(jpeg := io.BytesIO(), "JPEG")
    (data / "000003.png").rename(data / "000003.jpg").write_bytes(jpeg.getvalue()[:900])
    (data / "000011.png").write_bytes(b"")
    listed = r"\n  .*/000003.jpg is cut off or damaged.*\n  .*/000011.png is empty"
    changes = {
        "data.train": str(data),
        "model.dropout": 0.1,
        "train.micro_batch_size": 4,
        "train.eval_every": 4,
    }
    with pytest.raises(UserError, match=rf"2 pictures cannot be read.*skip_bad_images=true.{listed}"):
        prepared(tiny_config(tmp_path, changes))
    changes["data.skip_bad_images"] = True
    unbroken, broken = train(tmp_path, changes), train(tmp_path, changes, stop_at=5)
    assert "leaves out 2 pictures that cannot be read" in (printed := capfd.readouterr().err)
    assert "000003.jpg" in printed and "000011.png" in printed
    assert [unbroken.training.recipe.size(split) for split in ("train", "valid")] == [16, 2]
    for gone in ("cache", "image-tokenizer"):  # the checkpoint holds both tokenizers
        shutil.rmtree(tmp_path / gone)
    assert ending(broken.train().run) == ending(unbroken.run)
    sheets = [[(one.step, one.path.read_bytes()) for one in samples(each.run)] for each in (broken, unbroken)]
    assert sheets[0] == sheets[1] and [step for step, _ in sheets[0]] == [4, 8, 12]


@pytest.mark.slow
def test_the_micro_batch_changes_neither_the_weights_nor_the_evaluation(tmp_path):
    whole, split = (train(tmp_path, {"optim.name": "sgd", "train.micro_batch_size": size}) for size in (6, 1))
    torch.testing.assert_close(weights_of(whole.run), weights_of(split.run))
    last = untimed(whole.run)[-1]
    assert untimed(split.run)[-1] == pytest.approx(last, rel=1e-4)
    for prefix in ("train/", "valid/"):
        assert last[prefix + "loss"] == pytest.approx(
            (last[prefix + "text_loss"] + 7 * last[prefix + "image_loss"]) / 8
        )


def test_plateau_decay_reaches_the_optimizer(tmp_path):
    schedule = {"optim.plateau": True, "optim.plateau_patience": 0, "optim.plateau_cooldown": 0}
    # The rate is too low to move the loss. An epoch is six steps; the second ends in the first halving.
    idle = {"optim.name": "sgd", "optim.lr": 1e-5, "train.eval_every": "epoch", "train.previews": False}
    run = train(tmp_path, {**schedule, **idle, "train.steps": 20, "train.log_every": 1, "eval.prompts": 0})
    assert [row["lr"] for row in untimed(run.run)] == [1e-5] * 12 + [5e-6] * 6 + [2.5e-6] * 2
    assert {group["lr"] for group in run.training.trainer.optimizer.param_groups} == {2.5e-6}


def test_pictures_are_tokenized_once_and_each_visit_draws_a_caption(tmp_path, monkeypatch):
    config = tiny_config(tmp_path, {"data.train": str(twenty_pictures(tmp_path))})
    recipe = prepared(config)
    model, draw = recipe.build_model(), Draw("train", [3] * 20, range(20), 0, 0)
    tokens = recipe.batch(draw, model).inputs["tokens"]
    captions = recipe.text.inputs(recipe.splits["train"].captions[3], 9)
    assert {tuple(row) for row in tokens[:, :10]} == set(map(tuple, captions))
    cells = recipe.image_tokens.encode(recipe.splits["train"].pixels(32)[3:4], torch.device("cpu"))
    assert tokens[:1, 10:].tolist() == cells.tolist()
    monkeypatch.setattr(ImageTokens, "encode", None)
    assert (prepared(config).batch(draw, model).inputs["tokens"] == tokens).all()


def test_long_captions_are_cut_with_a_warning_or_refused(tmp_path, capfd):
    prepared(tiny_config(tmp_path, {"model.text_length": 4}))
    assert "has 20 captions of over 4 tokens" in capfd.readouterr().err
    with pytest.raises(UserError, match=r"\.png has one of 8\. Raise the length"):
        prepared(tiny_config(tmp_path, {"model.text_length": 4, "data.truncate_captions": False}))


def test_the_prompts_are_the_same_in_any_batches_and_half_place_two_shapes():
    asked = questions(USUAL, "valid", range(7), 7, 500)
    assert asked == [one for row in range(7) for one in questions(USUAL, "valid", [row], 7, 500)]
    for metric, number in (("prompt_accuracy", 500), ("unseen_prompt_accuracy", 250)):
        own = [one for one in asked if one.metric == metric]
        assert (
            len({one.seed for one in own}) == len(own) == 2 * sum(len(one.prompt.pairs) == 2 for one in own)
        )
        assert sum(bool({*one.prompt.pairs} & {*HELD_OUT}) for one in own) == (number if number == 250 else 0)
        assert len(own) == number


def test_prompt_accuracy_is_the_share_that_the_checker_passes(tmp_path, monkeypatch):
    def only_the_first_shape(self, captions, seeds):
        return [arrange(Prompt(Prompt.parse(caption).pairs[:1]), 0).draw() for caption in captions]

    monkeypatch.setattr(Painter, "paint", only_the_first_shape)
    recipe = prepared(tiny_config(tmp_path, {"eval.prompts": 12, "data.shapes": 200}))
    everything = range(recipe.size("valid"))
    with torch.no_grad():
        results = recipe.summarize(
            recipe.evaluate(Draw("valid", everything, everything, 0), recipe.build_model())
        )
    assert recipe.assets["seen_shapes"] == sorted(USUAL)
    for prefix in ("", "unseen_"):
        assert [results[f"{prefix}{kind}_accuracy"] for kind in ("prompt", "one_shape", "two_shape")] == [
            0.5,
            1,
            0,
        ]


def test_sampling_options(tmp_path, monkeypatch):
    recipe = prepared(tiny_config(tmp_path))
    model = initial_model(recipe).eval()
    monkeypatch.setattr(ImageTokens, "decode", lambda self, tokens: tokens.tolist())

    def tokens(*words):
        options = Drawing.parse(["--prompt", "a red circle|a blue square", "--count=2", *words], tmp_path)
        return [picture.pixels for picture in recipe.sample(model, options)]

    usual, likeliest = tokens(), tokens("--temperature=0")
    assert usual == tokens() != tokens("--seed=1") and len(set(map(tuple, usual))) == 4
    assert likeliest == tokens("--top-k=1") == tokens("--threshold=1") == tokens("--top-p=0.001")
    assert likeliest[0] == likeliest[1] != usual[0]
    # A tenth of all tokens is more than the 32 codes.
    assert tokens("--threshold=0.9") == tokens("--top-k=32") != tokens("--top-k=3")
    picture = twenty_pictures(tmp_path) / "000001.png"
    own = recipe.image_tokens.encode(recipe.splits["train"].subset([1]).pixels(32), torch.device("cpu"))[0]
    for words, kept in (([], 7), (["--keep=12"], 12)):
        primed = tokens("--image", str(picture), *words)
        assert {tuple(row[:kept]) for row in primed} == {tuple(own[:kept].tolist())}
        assert {len(row) for row in primed} == {16} and len({row[kept] for row in primed}) > 1
    with pytest.raises(UserError, match="say what to draw"):
        Drawing.parse(["--prompt= | "], tmp_path)
    for words, problem in (
        (["--keep=3"], "no effect without --image"),
        (["--image", str(picture), "--keep=16"], "must be below 16"),
        (["--image=gone.png"], "cannot read .*gone.png"),
        (["--input=prompts.txt"], "both give the prompts"),
        (["--top-k=1", "--threshold=0.5"], "keep one"),
        ([f"--out={picture}/x"], "is not a folder that can be written to"),
    ):
        with pytest.raises(UserError, match=problem):
            tokens(*words)


def test_a_vqgan_serves_as_the_tokenizer_and_travels_with_the_weights(tmp_path):
    torch.save({"state_dict": taming.state_dict()}, tmp_path / "last.ckpt")
    changes = {"image_tokenizer.source": str(tmp_path / "last.ckpt"), "train.steps": 2, "data.shapes": 4}
    run = train(tmp_path, {**changes, "eval.prompts": 0, "train.previews": False})
    (tmp_path / "last.ckpt").unlink()
    recipe = open_recipe(DalleRecipe, run.config, checkpoints.choose(run.run, "last"))
    [picture] = recipe.sample(initial_model(recipe), Drawing(prompt=("a red circle",), count=1))
    assert (picture.pixels.shape, recipe.vocabulary.codes, recipe.vocabulary.grid) == ((32, 32, 3), 16, 8)


def test_starting_weights_bring_their_tokenizers(tmp_path):
    first = train(tmp_path, {"train.steps": 1, "eval.prompts": 0})
    config = changed(first.config, {"train.init_from": first.run.folder, "image_tokenizer.source": None})
    recipe = prepared(changed(config, {"data.train": str(twenty_pictures(tmp_path))}))
    assert recipe.text.inner.to_str() == first.training.recipe.text.inner.to_str()
    assert recipe.config.prerequisite() is None
    for key, value in {"image_tokenizer.codes": 64, "data.vocab_size": 300, "model.heads": 1}.items():
        with pytest.raises(UserError, match=f"the settings have {key}={value}, but train.init_from"):
            prepared(changed(config, {key: value}))


@pytest.mark.slow
def test_the_image_tokenizer_learns_and_resumes_exactly(tmp_path):
    config = {
        "data": {"shapes": 60, "image_size": 32, "crop": 4, "max_images": 40, "max_epochs": 16},
        "model": {"patch": 4, "codes": 64, "width": 16, "layers": 1},
        "train": {"batch_size": 8, "eval_every": 40, "precision": "fp32"},
        "optim": {"lr": 0.03},
    }
    unbroken = InProcess(tmp_path, ImageTokenizerRecipe, config).train()
    broken = InProcess(tmp_path, ImageTokenizerRecipe, config).train(stop_at=33).train()
    assert ending(broken.run) == ending(unbroken.run)
    last, recipe = untimed(unbroken.run)[-1], unbroken.training.recipe
    tokenizer, pixels = ImageTokens.named(unbroken.run.folder), recipe.pixels["valid"]
    tokens = tokenizer.encode(pixels, torch.device("cpu"))
    error = ((torch.tensor(tokenizer.decode(tokens)) / 255 - torch.tensor(pixels) / 255) ** 2).mean()
    assert (last["step"], last["valid/code_usage"]) == (80, len(tokens.unique()) / 64)
    assert last["valid/psnr"] == pytest.approx(-10 * error.log10().item(), abs=1e-3)
    assert last["valid/psnr"] > 16  # all white has 10
    options = RoundTrip.parse(["--image", str(twenty_pictures(tmp_path) / "000001.png")], tmp_path)
    before, after = (one.pixels for one in recipe.sample(unbroken.training.trainer.model, options))
    assert (tokenizer.decode(tokenizer.encode(before[None], torch.device("cpu"))) == after).all()
    with pytest.raises(UserError, match="name a picture"):
        RoundTrip.parse([], tmp_path)

"""The gpt2 recipe beside `transformers`, and how it takes over weights and cuts text."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from train.training import GPT2, TINY, InProcess, changed, prose, untimed

from runyard.base.errors import UserError
from runyard.data import tokenizers
from runyard.nn.convert.hf_gpt2 import from_hugging_face
from runyard.nn.decoding import generate
from runyard.recipes.gpt2.windows import Windows
from runyard.train.batches import Draw
from runyard.train.engine.trainer import initial_model
from runyard.train.sampling import Sampling
from runyard.train.setup import open_recipe


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))


def starting_from(source, **changes):
    return open_recipe(GPT2, changed({"train": {"init_from": str(source)}}, changes), None)


def saved_by_transformers(folder, shard="1GB", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 600, "n_positions": 32, "n_embd": 24, "n_layer": 2, "n_head": 3}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **options))
    with torch.no_grad():
        for weight in model.parameters():  # biases and gains too, or a swap among them would go unseen
            weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizers.Bytes().save(folder)
    return model.eval()


def assert_same_logits_loss_and_gradients(ours, theirs, ids, tolerance):
    logits = theirs(ids[:, :-1]).logits
    loss = theirs(ids, labels=ids).loss
    loss.backward()
    our_loss = ours(ids[:, :-1], ids[:, 1:])["loss"] / ids[:, 1:].numel()
    our_loss.backward()
    torch.testing.assert_close(ours.logits(ids[:, :-1]), logits, rtol=1e-5, atol=tolerance)
    torch.testing.assert_close(our_loss, loss, rtol=1e-5, atol=0)
    gradients = ((name, weight.grad) for name, weight in theirs.named_parameters())
    expected = dict(from_hugging_face(gradients, tied=theirs.config.tie_word_embeddings))
    assert expected.keys() == dict(ours.named_parameters()).keys()
    for name, weight in ours.named_parameters():
        assert (weight.grad - expected[name]).norm() < 10 * tolerance * expected[name].norm(), name


@pytest.mark.parametrize(("tied", "shard"), [(True, "1GB"), (False, "40KB")])
def test_a_tiny_random_model_matches_transformers(tmp_path, tied, shard):
    theirs = saved_by_transformers(tmp_path, shard, tie_word_embeddings=tied)
    ours = initial_model(starting_from(tmp_path))
    assert_same_logits_loss_and_gradients(ours, theirs, torch.randint(600, (3, 32)), 1e-5)


@pytest.mark.slow
def test_openais_gpt2_matches_transformers():
    recipe = starting_from(tokenizers.GPT2)
    ours = initial_model(recipe)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(tokenizers.GPT2).eval()
    assert sum(weight.numel() for weight in ours.parameters()) == 124_439_808
    assert recipe.tokenizer.encode("Hello world<|endoftext|>").tolist() == [15496, 995, 50256]
    ids = torch.tensor(recipe.tokenizer.encode("The tide rose, and the boats rose with it."))[None].long()
    assert_same_logits_loss_and_gradients(ours, theirs, ids, 1e-4)
    greedy = theirs.generate(ids, max_new_tokens=6, do_sample=False)[:, ids.shape[1] :]
    assert generate(ours, ids, 6, temperature=0).tolist() == greedy.tolist()


def test_a_shorter_context_keeps_the_first_positions(tmp_path):
    theirs = saved_by_transformers(tmp_path)
    ours, ids = initial_model(starting_from(tmp_path, **{"model.context": 8})), torch.randint(600, (1, 8))
    assert ours.context == 8
    torch.testing.assert_close(ours.logits(ids), theirs(ids).logits)


def test_starting_weights_are_evaluated_without_training_text(tmp_path):
    saved_by_transformers(tmp_path)
    (book := tmp_path / "book.txt").write_text("x" * 50)
    config = {"train": {"init_from": str(tmp_path), "steps": 0}, "data": {"valid": str(book)}}
    (row,) = untimed(InProcess(tmp_path / "runs", GPT2, config).train().run)
    assert (row["step"], row["valid/tokens"]) == (0, 49)


def test_ids_that_the_tokenizer_lacks_are_never_sampled(tmp_path):
    saved_by_transformers(tmp_path)
    recipe = starting_from(tmp_path)
    (text,) = recipe.sample(initial_model(recipe).eval(), Sampling(length=50, temperature=9))
    assert len(text) > 20  # decoding an id past the 256 bytes would have raised


@pytest.mark.parametrize(
    ("changes", "config", "removed", "message"),
    [
        ({"model.layers": 5}, {}, None, "model.layers=5, but .* has model.layers=2"),
        ({"model.context": 64}, {}, None, "model.context=32"),
        ({"data.tokenizer": "chars"}, {}, None, "data.tokenizer=chars"),
        ({}, {"n_layer": 3}, None, "lacks 'blocks.2"),
        ({}, {"n_layer": 1}, None, "no tensor 'blocks.1"),
        ({}, {"vocab_size": 700}, None, r"\[600, 24\] there and \[700, 24\] here"),
        ({}, {"model_type": "llama"}, None, "model_type='llama'"),
        ({}, {}, "model.safetensors", "has no model.safetensors"),
        ({}, {}, "tokenizer.json", "has no tokenizer.json"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, changes, config, removed, message):
    saved_by_transformers(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **config}))
    if removed:
        (tmp_path / removed).unlink()
    with pytest.raises(UserError, match=message):
        recipe = starting_from(tmp_path, **changes)
        recipe.check_source(recipe.source)
        recipe.tokenizer.encode("text")


def test_the_validation_loss_scores_every_held_back_token_once(tmp_path):
    (book := tmp_path / "book.txt").write_text(text := prose()[:1000])
    recipe = open_recipe(GPT2, changed(TINY, {"data.train": str(book)}), None)
    recipe.prepare()
    model, everything = initial_model(recipe).eval(), range(recipe.size("valid"))
    held = torch.tensor(recipe.tokenizer.encode(text[900:])).long()
    with torch.no_grad():
        draws = Draw("valid", everything, everything, 0).parts(5)
        results = recipe.summarize([row for draw in draws for row in recipe.evaluate(draw, model)])
        logits = torch.cat([model.logits(window[None])[0] for window in held[:-1].split(8)])
    assert results["tokens"] == 99
    assert results["loss"] == pytest.approx(float(F.cross_entropy(logits, held[1:])), abs=1e-5)
    with pytest.raises(UserError, match="'é', which was not in the text"):
        recipe.sample(model, Sampling(prompt="the é"))


@pytest.mark.parametrize("length", [9, 10, 16, 17, 41])
def test_training_windows_are_whole_and_come_to_cover_every_token(length):
    windows = Windows(np.arange(length), context=8)
    positions = range(200 * (per_epoch := windows.count(training=True)))
    batch = windows.batch(
        Draw("train", [position % per_epoch for position in positions], positions, 0, step=0)
    )
    assert (batch.inputs["targets"] == batch.inputs["tokens"] + 1).all()
    assert set(batch.inputs["targets"].flat) == set(range(1, length))
    assert batch.count == 8 * len(positions)


def prepared(folder, changes):
    (book := folder / "book.txt").write_text(prose())
    recipe = open_recipe(GPT2, changed(TINY, {"data.train": str(book), **changes}), None)
    recipe.prepare()
    return recipe


def test_ngrams_are_learned_beside_frozen_embeddings(tmp_path):
    model = prepared(tmp_path, {"model.ngrams": 3, "model.freeze_embeddings": True}).build_model()
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    assert frozen == {"embed.tokens.weight", "embed.positions.weight"}


@pytest.mark.parametrize("ngrams", [1, 2])
def test_rows_for_ngrams_are_not_ignored_in_silence(tmp_path, capsys, ngrams):
    prepared(tmp_path, {"model.ngrams": ngrams, "model.ngram_rows": 64})
    assert ("model.ngram_rows has no effect" in capsys.readouterr().err) == (ngrams == 1)

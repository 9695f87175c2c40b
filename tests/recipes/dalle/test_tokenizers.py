"""The tokenizers of captions and of pictures."""

import gzip
import os
import sys
import types

import numpy as np
import pytest
import torch
from recipes.dalle import taming

from runyard.base.errors import UserError
from runyard.nn.models.image_autoencoder import ImageAutoencoder
from runyard.nn.models.vqgan import VQGAN, VQGANShape
from runyard.recipes.dalle.image_tokens import ImageTokens
from runyard.recipes.dalle.text import CaptionTokenizer

# Written by YouTokenToMe 1.0.6 for "a cat" and "a hat at a cat".
YOU_TOKEN_TO_ME = "5 4\n99 7\n104 8\n9601 4\n116 6\n97 5\n5 6 9\n4 5 10\n7 9 11\n4 11 12\n1 0 2 3\n"
CPU = torch.device("cpu")


def read(folder, content, name="vocabulary.txt"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return CaptionTokenizer.read(folder / name)


def test_a_trained_bpe_ignores_case_and_a_words_place_and_takes_any_text():
    tokenizer = CaptionTokenizer.fit(["A red circle", "red square"] * 3, 400)
    [first], [_, second], foreign = tokenizer.encode(["RED", " a\t red ", "猫"])
    assert (first, len(foreign), tokenizer.size) == (second, 4, 400)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_youtokentome_model_gives_that_librarys_ids(tmp_path, line_end):
    tokenizer = read(tmp_path, YOU_TOKEN_TO_ME.replace("\n", line_end))
    for one in (tokenizer, read(tmp_path, tokenizer.inner.to_str(), "tokenizer.json")):
        assert one.encode(["a  cat", "that Dog!! hat"]) == [[10, 12], [4, 6, 8, 9, 4, 1, 4, 8, 9]]
        assert one.size == 13


def test_clips_merges_are_numbered_as_clip_does(tmp_path):
    """Its own file is gzipped, and goes on past the merges that it uses. Ids below 512 are as in CLIP."""
    letters = [chr(point) for point in (*range(33, 127), *range(161, 173), *range(174, 324))]
    filler = [f"{first} {second}" for first in letters[:-200:-1] for second in letters]
    merges = ["#version: 0.2", "c a", "ca t</w>", "' s</w>", *(line for line in filler if line[0] > "~")]
    merges += [f"{first} {second}</w>" for first in letters[100:] for second in letters]
    tokenizer = read(tmp_path, gzip.compress("\n".join(merges).encode()), "bpe_simple_vocab_16e6.txt.gz")
    assert len(merges) > tokenizer.size == 49_408
    assert tokenizer.encode(["A  Cat’s 42!", "cab"]) == [[320, 513, 514, 275, 273, 256], [512, 321]]
    assert tokenizer.inputs(["!?"], 3).tolist() == [[0, 0, 286, 49_410]]  # id 0 is `!`, and no padding


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (YOU_TOKEN_TO_ME[:-15], "it announces 11 lines and has 10"),
        (YOU_TOKEN_TO_ME.replace("4 11 12", "4 77 12"), "it has no id 77"),
        ("#version: 0.2\nĠ t\n", "no merge ends a word"),
        ("just words", "its first line matches none"),
        ('{"model": ', "tokenizer.json"),
    ],
)
def test_a_damaged_text_tokenizer_is_refused(tmp_path, content, reason):
    with pytest.raises(UserError, match=rf"vocabulary.txt is not a whole .*{reason}"):
        read(tmp_path, content)


@pytest.mark.parametrize("codes", [4, 8, 512, 1024])
def test_every_code_stands_for_its_own_latents(codes):
    model = ImageAutoencoder(patch=2, codes=codes, width=4, layers=0)
    digits = torch.arange(codes)[:, None] // model.places % model.levels
    assert len(digits.unique(dim=0)) == codes
    assert model._digits(model._centres(digits)).tolist() == digits.tolist()


def test_the_training_loss_is_that_of_the_round_trip_and_a_token_sees_only_its_patch():
    torch.manual_seed(0)
    model = ImageAutoencoder(patch=4, codes=64, width=16, layers=1)
    model.decoder[-1].weight.data /= 4  # so that nothing is clipped
    pixels = torch.tensor(taming.picture())
    tokens = model.encode(pixels)
    error = ((model.decode(tokens).float() - pixels) / 127.5).square().sum()
    assert model(pixels).item() == pytest.approx(error.item(), rel=0.005)
    pixels[:, 8:] = 0
    assert model.encode(pixels)[:, :2].tolist() == tokens[:, :2].tolist()
    assert len(model.encode(pixels)[:, 2:].unique()) == 1 < len(tokens.unique())


def test_the_size_of_the_imagenet_vqgan():
    with torch.device("meta"):
        model = VQGAN(VQGANShape())
    assert (sum(weight.numel() for weight in model.parameters()), model.patch) == (72_141_699, 16)


def test_a_lightning_checkpoint_of_a_vqgan_gives_what_taming_transformers_does(tmp_path, monkeypatch):
    """The expected values are from that project's own Encoder, VectorQuantizer2 and Decoder."""
    name = "pytorch_lightning.callbacks.model_checkpoint"
    with monkeypatch.context() as patch:
        for module in ("pytorch_lightning", "pytorch_lightning.callbacks", name):
            patch.setitem(sys.modules, module, types.ModuleType(module))
        callback = sys.modules[name].ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": name})
        saved = {"state_dict": taming.state_dict(), "callbacks": {callback: {"best": 1.0}}, "epoch": 3}
        torch.save(saved, tmp_path / "last.ckpt")
    vqgan = ImageTokens.named(str(tmp_path / "last.ckpt"))
    tokens = vqgan.encode(taming.picture(), CPU)
    assert tokens.tolist() == [[15, 5, 8, 15, 15, 5, 5, 15, 15, 5, 5, 15, 15, 15, 15, 15]]
    expected = [[164, 255, 114], [61, 255, 17], [94, 255, 255], [36, 255, 144]]
    np.testing.assert_allclose(vqgan.decode(tokens)[0, [0, 5, 10, 15], [3, 8, 13, 15]], expected, atol=1)


def without(name):
    return {"state_dict": {key: tensor for key, tensor in taming.state_dict().items() if key != name}}


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        (lambda: without("quantize.embedding.weight"), "not a checkpoint of .* lacks 'quantize.embedding"),
        (lambda: without("decoder.up.1.block.1.conv2.bias"), "lacks 'decoder.up.1.block.1.conv2.bias'"),
        (lambda: [1, 2], "not a checkpoint of taming-transformers"),
        (lambda: {**without(""), "hook": os.getcwd}, "loading it would run code"),
    ],
)
def test_other_checkpoints_are_refused(tmp_path, saved, problem):
    torch.save(saved(), tmp_path / "last.ckpt")
    with pytest.raises(UserError, match=problem):
        ImageTokens.named(str(tmp_path / "last.ckpt"))

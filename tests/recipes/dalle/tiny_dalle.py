"""A tiny DALL-E on drawn shapes, with an untrained image tokenizer."""

import json

import torch
from train.training import changed

from runyard.nn.models.image_autoencoder import ImageAutoencoder
from runyard.recipes.dalle.recipe import DalleRecipe
from runyard.train.setup import open_recipe
from runyard.train.weights.files import write_tensors

TINY = {
    "data": {"shapes": 40, "image_size": 32, "vocab_size": 320},
    "model": {
        "layers": 4,
        "width": 16,
        "heads": 2,
        "head_size": 4,
        "text_length": 9,
        "attention": ["axial_row", "axial_col", "conv_like", "full"],
    },
    "train": {"steps": 12, "batch_size": 6, "log_every": 4, "eval_every": None, "precision": "fp32"},
    "optim": {"lr": 0.01},
    "eval": {"prompts": 4},
}


def untrained_tokenizer(folder):
    """In the form of an export."""
    if not (place := folder / "image-tokenizer").exists():
        place.mkdir()
        shape = {"patch": 8, "codes": 32, "width": 8, "layers": 1}
        torch.manual_seed(0)
        write_tensors(place / "model.safetensors", ImageAutoencoder(**shape).state_dict())
        (place / "assets.json").write_text(json.dumps({"image_tokenizer": {"kind": "fsq", "shape": shape}}))
    return str(place)


def tiny_config(folder, changes=None):
    return changed(TINY, {"image_tokenizer.source": untrained_tokenizer(folder), **(changes or {})})


def prepared(config):
    recipe = open_recipe(DalleRecipe, config, None)
    recipe.prepare()
    return recipe

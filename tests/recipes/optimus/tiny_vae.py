"""A tiny Optimus and sentences for it."""

import random

from train.training import changed

from runyard.recipes.optimus.recipe import OptimusRecipe
from runyard.train.setup import open_recipe

TINY = {
    "data": {"vocab_size": 300},
    "model": {"layers": 2, "width": 16, "heads": 2, "latent_size": 4, "dim_target_kl": 0.05},
    "train": {"steps": 12, "batch_size": 6, "log_every": 4, "precision": "fp32"},
    "optim": {"lr": 0.01},
    "eval": {"draws": 3},
}


def sentences(count=40, seed=0):
    chooser = random.Random(seed)
    parts = (
        ["a dog", "the old man", "two girls"],
        ["runs", "sleeps", "sings"],
        [".", "in the park .", "here ."],
    )
    return "".join(" ".join(map(chooser.choice, parts)) + "\n" for _ in range(count))


def tiny_config(folder, changes=None, text=None):
    path = folder / "sentences.txt"
    path.write_bytes(sentences().encode() if text is None else text)
    return changed(TINY, {"data.train": str(path), **(changes or {})})


def prepared(config):
    recipe = open_recipe(OptimusRecipe, config, None)
    recipe.prepare()
    return recipe

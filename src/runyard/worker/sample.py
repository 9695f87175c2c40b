"""Generates text from a run's checkpoint. It needs none of the run's data."""

from typing import Any

from runyard.recipes import recipe_class
from runyard.store import checkpoints
from runyard.store.run import Run
from runyard.train.hardware import choose_hardware, seed_generators
from runyard.train.learner import initial_model
from runyard.train.recipe import Sampling
from runyard.train.setup import open_recipe


def handle(request: dict[str, Any]) -> list[str]:
    checkpoint = checkpoints.choose(Run(request["run"]), request["at"])
    recipe = open_recipe(recipe_class(request["recipe"]), request["config"], checkpoint, continued=False)
    # A model that was trained on a GPU must be usable on a laptop.
    anywhere = recipe.config.train.model_copy(update={"device": "auto", "precision": "fp32"})
    hardware = choose_hardware(anywhere, threads=None, earlier={})
    hardware.activate()
    model = initial_model(recipe).to(hardware.device).eval().requires_grad_(False)
    options = Sampling(**request["options"])
    seed_generators(options.seed)
    return recipe.sample(model, options)

"""Generates from a run's checkpoint. It needs none of the run's data."""

from pathlib import Path
from typing import Any

import click

from runyard.data.hub import pin_revisions
from runyard.recipes import recipe_class
from runyard.store import checkpoints
from runyard.store.run import Run
from runyard.train.recipe import Recipe
from runyard.train.sampling import PictureOptions
from runyard.train.setup import open_recipe


def handle(request: dict[str, Any]) -> dict[str, Any]:
    """The results and what separates them, or with `help` the text that lists the recipe's options."""
    recipe_type = recipe_class(request["recipe"])
    if request["help"]:
        command = click.Command("sample", params=recipe_type.Options.click_options(), add_help_option=False)
        usage = "runyard sample RUN [--at CHECKPOINT] [--json]"
        return {"results": [command.get_help(click.Context(command, info_name=usage))], "separator": ""}
    options = recipe_type.Options.parse(request["words"], Path(request["folder"]))
    run = Run(request["run"])
    checkpoint = checkpoints.choose(run, request["at"])
    pin_revisions(run.record().revisions)
    recipe = open_recipe(recipe_type, request["config"], checkpoint, continued=False)
    results = list(recipe.sample(model_for_sampling(recipe, options.seed), options))
    if isinstance(options, PictureOptions):
        from runyard.worker.pictures import write_pictures

        results = write_pictures(results, options.out)
        return {"results": results, "texts": [result["path"] for result in results], "separator": "\n"}
    return {"results": results, "separator": options.separator}


def model_for_sampling(recipe: Recipe[Any], seed: int) -> Any:
    """Torch loads only now, so that a wrong option is reported at once."""
    from runyard.train.device.hardware import choose_hardware, seed_generators
    from runyard.train.engine.trainer import initial_model

    # A model that was trained on a GPU must be usable on a laptop.
    anywhere = recipe.config.train.model_copy(update={"device": "auto", "precision": "fp32"})
    hardware = choose_hardware(anywhere, threads=None, earlier={})
    hardware.activate()
    model = initial_model(recipe).to(hardware.device).eval().requires_grad_(False)
    seed_generators(seed)
    return model

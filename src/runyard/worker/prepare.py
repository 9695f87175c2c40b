"""Reads and checks the data and starting weights of some configs, before any run is made."""

import json
from typing import Any

from runyard.recipes import recipe_class
from runyard.store import checkpoints
from runyard.store.run import Run
from runyard.train.setup import open_recipe, total_steps


def handle(request: dict[str, Any]) -> list[dict[str, str]]:
    """Fingerprints for each of `configs`. With `run`, its checkpoint (the one `at`, if given) is used."""
    recipe_type = recipe_class(request["recipe"])
    checkpoint = None
    if request.get("run") is not None:
        run, at = Run(request["run"]), request.get("at")
        checkpoint = checkpoints.newest_whole(run) if at is None else checkpoints.choose(run, str(at))
    prepared: dict[str, dict[str, str]] = {}
    results = []
    for config in request["configs"]:
        key = _what_matters(config)
        if key not in prepared:
            recipe = open_recipe(recipe_type, config, checkpoint)
            prepared[key] = recipe.prepare()
            if recipe.source is not None:
                recipe.check_source(recipe.source)
            if checkpoint is not None and request.get("at") is not None:
                total_steps(recipe, checkpoint.step)
        results.append(prepared[key])
    return results


def _what_matters(config: dict[str, Any]) -> str:
    """Equal for configs that need the same preparation, such as a sweep's rates and seeds."""
    relevant = {**config, "optim": None, "train": config.get("train", {}).get("init_from")}
    return json.dumps(relevant, sort_keys=True)

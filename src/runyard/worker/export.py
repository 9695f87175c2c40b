"""Writes a run's model to a folder, which appears whole or not at all."""

from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.base.files import sync, walk_files
from runyard.base.readers import readers_of
from runyard.data.files import new_folder
from runyard.data.hub import pin_revisions
from runyard.recipes import recipe_class
from runyard.recipes.llm.recipe import LLMRecipe
from runyard.store import checkpoints
from runyard.store.run import Run
from runyard.train.setup import open_recipe
from runyard.train.weights.source import Source


def handle(request: dict[str, Any]) -> int:
    """Returns the checkpoint's step."""
    folder = Path(request["folder"])
    with new_folder(folder, readers_of(Path(request["run"]), folder)) as draft:
        checkpoint = checkpoints.choose(Run(request["run"]), request["at"])
        pin_revisions(Run(request["run"]).record().revisions)
        recipe = open_recipe(recipe_class(request["recipe"]), request["config"], checkpoint, continued=False)
        if not request["adapter"]:
            recipe.export(Source.of(checkpoint), draft)
        elif isinstance(recipe, LLMRecipe):
            recipe.export(Source.of(checkpoint), draft, adapter=True)
        else:
            raise UserError("--adapter is for runs of the llm recipe.")
        for file in walk_files(draft):
            sync(file)
    return checkpoint.step

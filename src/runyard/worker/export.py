"""Writes a run's model to a folder, which appears whole or not at all."""

import shutil
from pathlib import Path
from typing import Any

from runyard.base.errors import RunyardError, UserError
from runyard.base.files import sync, temporary_name, walk_files
from runyard.recipes import recipe_class
from runyard.store import checkpoints
from runyard.store.run import Run
from runyard.train.setup import open_recipe
from runyard.train.sources import Source


def handle(request: dict[str, Any]) -> int:
    """Returns the checkpoint's step."""
    target = Path(request["folder"])
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Choose a new one.")
    checkpoint = checkpoints.choose(Run(request["run"]), request["at"])
    recipe = open_recipe(recipe_class(request["recipe"]), request["config"], checkpoint, continued=False)
    draft = temporary_name(target)
    try:
        draft.mkdir(parents=True)
        recipe.export(Source.of(checkpoint), draft)
        for file in walk_files(draft):
            sync(file)
        draft.rename(target)
    except OSError as error:
        raise RunyardError(f"could not write {target}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return checkpoint.step

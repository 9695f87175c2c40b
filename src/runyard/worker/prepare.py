"""Reads and checks the data and starting weights of some configs, before any run is made."""

import json
from typing import Any

import msgspec

from runyard.data import hub
from runyard.data.hub_watch import watch_downloads
from runyard.recipes import recipe_class
from runyard.spec.job import is_own_recipe
from runyard.spec.settings import validate
from runyard.store import checkpoints, remote
from runyard.store.pins import Pins
from runyard.store.run import Run
from runyard.train.config import TrainConfig
from runyard.train.device import xla
from runyard.train.setup import open_recipe, saved_progress, total_steps
from runyard.train.starts import Starts, find_starts


def handle(request: dict[str, Any]) -> list[dict[str, Any]]:
    """Fingerprints and pins for each of `configs`. With `run`, its checkpoint (the one `at`) is used."""
    recipe_type = recipe_class(request["recipe"])
    is_own = is_own_recipe(request["recipe"])
    checkpoint = None
    if request.get("run") is not None:
        run, at = Run(request["run"]), request.get("at")
        checkpoint = checkpoints.newest_whole(run) if at is None else checkpoints.choose(run, str(at))
    prepared: dict[str, dict[str, Any]] = {}
    results = []
    for config, held in zip(request["configs"], msgspec.convert(request["held"], list[Pins]), strict=True):
        is_new = request.get("run") is None or request.get("at") is not None
        settings = validate(recipe_type.Config, config)
        train = settings.train
        if train.device == "xla":
            xla.check(settings, recipe_type)
        _check_places(train, is_new=is_new, elsewhere=request.get("elsewhere", False))
        key = f"{_what_matters(config)} {held.weights} {held.revisions}"
        if key not in prepared:
            hub.pin_revisions(held.revisions, others_are_newest=True)
            if is_own:
                watch_downloads(held.revisions)
            # A checkpoint takes the place of the starting weights, which remain its origin.
            starts = Starts(config, held) if checkpoint else find_starts(recipe_type.Config, config, held)
            recipe = open_recipe(recipe_type, starts.settings, checkpoint)
            data = recipe.prepare()
            if recipe.source is not None:
                recipe.check_source(recipe.source)
            if is_new and recipe.source is not None and recipe.source.continued:
                total_steps(recipe, saved_progress(recipe, is_own=checkpoint is not None))
            # What a user's own recipe loads is known only once it runs.
            revisions = (held if is_own else starts.pins).revisions | hub.revisions_read()
            prepared[key] = {"data": data, "pins": msgspec.structs.replace(starts.pins, revisions=revisions)}
        results.append(prepared[key])
    return results


def _check_places(train: TrainConfig, *, is_new: bool, elsewhere: bool) -> None:
    if train.device not in ("auto", "cpu") and not elsewhere:  # a login node has no GPU
        from runyard.train.device.hardware import require_device

        require_device(train.device)
    if is_new and train.model_dir and not (train.continues_model_dir and remote.holds_run(train.model_dir)):
        remote.ensure_unused(train.model_dir)


def _what_matters(config: dict[str, Any]) -> str:
    """Equal for configs that need the same preparation, such as a sweep's rates and seeds."""
    train = config.get("train", {})
    if train.get("restore") == "everything":  # the source must then suit the optimizer and the length too
        return json.dumps(config, sort_keys=True)
    relevant = {**config, "optim": None, "train": train.get("init_from")}
    return json.dumps(relevant, sort_keys=True)

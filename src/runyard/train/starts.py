"""Says exactly which weights a run starts from, and finds the same ones again for its resumes and forks."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.base.files import file_digest
from runyard.base.storage import shown
from runyard.data.digests import digest_of_files
from runyard.spec.settings import NamesARun, marked_fields, path_fields, validate
from runyard.spec.values import assign, has_key, lookup
from runyard.store.checkpoints import MANIFEST
from runyard.store.pins import Pins
from runyard.train.config import RecipeConfig
from runyard.train.weights.source import folder_of

# What a loader may open. A model's folder often holds its card, logs and pickles too.
_MODEL_FILE = re.compile(
    r"checkpoint|[^.].*\.(?:safetensors|json|txt|bpe|model|jinja|index|data-\d+-of-\d+)", re.DOTALL
)


@dataclass
class Starts:
    settings: dict[str, Any]  # with the folder of its checkpoint in place of each run
    pins: Pins = field(default_factory=Pins)


def find_starts(kind: type[RecipeConfig], settings: Mapping[str, Any], held: Pins) -> Starts:
    """Pin the weights that the settings name. Those that `held` pins must still be what they were."""
    starts = Starts(dict(settings))
    for key, takes_runs in _weight_settings(kind).items():
        place = lookup(settings, key) if has_key(settings, key) else None
        if not isinstance(place, str) or not place or os.path.isfile(place):  # a recipe fingerprints a file
            continue
        name = f"{key} ({shown(place)})"
        folder = held.checkpoints.get(key, place)
        folder = folder_of(folder, name) if takes_runs else folder
        if not os.path.isdir(folder):  # the Hub's client pins a name, and the recipe refuses anything else
            continue
        pin = starts.pins.weights[key] = _pin_of(Path(folder))
        if held.weights.get(key, pin) != pin:
            raise UserError(
                f"{name} no longer holds the weights that run {held.run} started from. Put those back, or "
                f"start from the current weights with: runyard fork {held.run} {key}={shown(place)}"
            )
        if takes_runs and os.path.isfile(os.path.join(folder, MANIFEST)):
            starts.pins.checkpoints[key] = folder
            # A run that takes over its own `model_dir` knows that by the two settings being equal.
            if not (key == "train.init_from" and validate(kind, settings).train.continues_model_dir):
                starts.settings = assign(starts.settings, key, folder)
    return starts


def _weight_settings(kind: type[RecipeConfig]) -> dict[str, bool]:
    """The keys that take a folder or a model's name, and whether each takes a run too."""
    named = {key: False for key, mark in path_fields(kind).items() if mark.if_exists}
    return named | dict.fromkeys(
        marked_fields(RecipeConfig, NamesARun) | marked_fields(kind, NamesARun), True
    )


def _pin_of(folder: Path) -> str:
    if (folder / MANIFEST).is_file():  # it holds the checksums of the rest
        return f"sha256:{file_digest(folder / MANIFEST)}"
    files = {path.name: path for path in folder.iterdir() if _MODEL_FILE.fullmatch(path.name)}
    return f"sha256:{digest_of_files({name: path for name, path in files.items() if path.is_file()})}"

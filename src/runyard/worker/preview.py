"""Reads a job's data as a run would, and returns its first samples."""

import itertools
from typing import Any

from runyard.base.errors import UserError
from runyard.data.chat.dataset import ChatData
from runyard.recipes import recipe_class
from runyard.train.config import SPLITS
from runyard.train.setup import open_recipe

_LONGEST = 2000  # characters of a sample that is not tokens


def handle(request: dict[str, Any]) -> dict[str, Any]:
    recipe, split = open_recipe(recipe_class(request["recipe"]), request["config"], None), request["split"]
    recipe.prepare()
    samples = recipe.samples.get(split, ())
    if not len(samples):
        raise UserError(
            f"this job has no {split} samples to show. `runyard data inspect FILE` says what a file holds."
        )
    shown = range(min(request["count"], len(samples)))
    sizes = {name: recipe.size(name) for name in SPLITS}
    if not isinstance(samples, ChatData):
        return {"sizes": sizes, "samples": [{"value": repr(samples[index])[:_LONGEST]} for index in shown]}
    return {"sizes": sizes, **samples.facts(), "samples": [_described(samples, index) for index in shown]}


def _described(data: ChatData, index: int) -> dict[str, Any]:
    sequences = []
    for ids, trained in data[index]:
        runs = itertools.groupby(range(len(ids)), key=trained.__getitem__)
        parts = [
            {"text": data.template.decode(ids[list(at)].tolist()), "trained": bool(flag)} for flag, at in runs
        ]
        sequences.append({"ids": ids.tolist(), "trained": trained.tolist(), "parts": parts})
    return {"place": data.place(index), "sequences": sequences}

"""From a job's settings to a recipe that is ready to use. Loads without torch."""

import math
from collections.abc import Mapping
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.settings import validate
from runyard.store.checkpoints import Checkpoint
from runyard.train.recipe import Recipe
from runyard.train.sources import Source

_MOST_EVALUATIONS = 10
_STEPS_PER_VALID_BATCH = 7  # a forward pass is a third of a step, so evaluating adds about 5%


def open_recipe(
    recipe_class: type[Recipe[Any]],
    settings: Mapping[str, Any],
    checkpoint: Checkpoint | None,
    *,
    continued: bool = True,
) -> Recipe[Any]:
    """A checkpoint takes the place of `train.init_from`, which then need not exist any more."""
    config = validate(recipe_class.Config, settings)
    if checkpoint is not None:
        return recipe_class(config, Source.of(checkpoint, continued=continued))
    return recipe_class(config, Source.named(config.train.init_from) if config.train.init_from else None)


def total_steps(recipe: Recipe[Any], start: int = 0) -> int:
    train = recipe.config.train
    steps = train.steps
    if steps is None:
        steps = math.ceil(round(train.epochs * recipe.steps_per_epoch(), 6))
    if 0 < steps < start:
        raise UserError(
            f"the checkpoint is at step {start}, past this run's {steps} steps. Steps count from the start "
            f"of training: set train.steps above {start}, or to 0 to evaluate only."
        )
    return steps


def evaluation_interval(recipe: Recipe[Any], steps: int) -> int | None:
    """`train.eval_every`. `auto` is as often as is cheap, at most ten times a run, and on a log step."""
    train = recipe.config.train
    if train.eval_every != "auto":
        return train.eval_every
    cheap = _STEPS_PER_VALID_BATCH * recipe.size("valid") / train.batch_size
    return math.ceil(max(1, cheap, steps / _MOST_EVALUATIONS) / train.log_every) * train.log_every


def changed_data(recorded: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    return [key for key, fingerprint in found.items() if recorded.get(key, fingerprint) != fingerprint]

"""From a job's settings to a recipe that is ready to use. Loads without torch."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from runyard.base.errors import UserError
from runyard.spec.settings import validate
from runyard.store.checkpoints import Checkpoint
from runyard.train.progress import Progress
from runyard.train.recipe import Recipe, seed_for_reading
from runyard.train.weights.source import PROGRESS, Source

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
    if config.train.weight_rounding and not recipe_class.bf16_weights:
        raise UserError(
            f"train.weight_rounding needs a model that runs wholly in 16 bits, and {recipe_class.__name__} "
            "does not say so (`bf16_weights`). Use train.weight_rounding=null."
        )
    if config.train.data_workers not in (0, "auto") and not has_pure_batches(recipe_class):
        raise UserError(
            f"train.data_workers needs batches that depend only on their draws, and {recipe_class.__name__} "
            "does not say so (`pure_batches`). Use train.data_workers=auto."
        )
    seed_for_reading()
    if checkpoint is not None:
        return recipe_class(config, Source.of(checkpoint, continued=continued))
    if not (train := config.train).init_from:
        return recipe_class(config, None)
    return recipe_class(config, Source.named(train.init_from, continued=train.restore == "everything"))


def has_pure_batches(recipe_class: type[Recipe[Any]]) -> bool:
    """A built-in recipe does not speak for a user's subclass of it."""
    promiser = next(each for each in recipe_class.__mro__ if "pure_batches" in vars(each))
    is_own = promiser is recipe_class or not promiser.__module__.startswith("runyard.")
    return recipe_class.pure_batches and is_own


def saved_progress(recipe: Recipe[Any], *, is_own: bool) -> Progress:
    """Where training begins. `is_own` says that the source is the run's own, not `train.init_from`."""
    source, optimizer = recipe.source, recipe.config.optim.name
    if source is None or not source.continued:
        return Progress(optimizer=optimizer, tokens=0)
    if source.has_training_state:
        progress = msgspec.convert(json.loads(Path(source.location, PROGRESS).read_bytes()), Progress)
    else:
        progress = Progress(step=recipe.foreign_state(source).step, optimizer=optimizer)
    if not is_own:
        progress.restored_step = progress.step
    return progress


def total_steps(recipe: Recipe[Any], progress: Progress | None = None) -> int:
    train = recipe.config.train
    steps = train.steps
    if steps is None:
        steps = math.ceil(round(train.epochs * recipe.steps_per_epoch(), 6))
    if (limit := recipe.step_limit()) is not None:
        steps = min(steps, limit)
    if progress is not None and steps and train.count_from_restored:
        steps += progress.restored_step
    if progress is not None and 0 < steps < (start := progress.step):
        raise UserError(
            f"the checkpoint is at step {start}, past this run's {steps} steps. Steps count from the start "
            f"of training: set train.steps above {start}, or to 0 to evaluate only."
        )
    return steps


def evaluation_interval(recipe: Recipe[Any], steps: int) -> int | None:
    """`train.eval_every`. `auto` is as often as is cheap, at most ten times a run, and on a log step."""
    train = recipe.config.train
    if train.eval_every == "epoch":
        return max(1, math.ceil(round(recipe.steps_per_epoch(), 6)))
    if train.eval_every != "auto":
        return train.eval_every
    cheap = _STEPS_PER_VALID_BATCH * recipe.size("valid") / train.batch_size
    return math.ceil(max(1, cheap, steps / _MOST_EVALUATIONS) / train.log_every) * train.log_every


def changed_data(recorded: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    return [key for key, fingerprint in found.items() if recorded.get(key, fingerprint) != fingerprint]

"""Evaluates a run's checkpoint, on its own validation and test data or on other data."""

from typing import Any

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.hub import pin_revisions
from runyard.data.splits import after_training, split_settings
from runyard.recipes import recipe_class
from runyard.store import checkpoints
from runyard.store.evaluations import Evaluation
from runyard.store.run import Run
from runyard.train.config import DataConfig
from runyard.train.device.hardware import choose_hardware
from runyard.train.engine.trainer import warn_about
from runyard.train.engine.xla_trainer import trainer_class
from runyard.train.setup import changed_data, open_recipe
from runyard.train.weights.source import Source

_SPLITS = ("valid", "test")


def handle(request: dict[str, Any]) -> list[Evaluation]:
    """One for each split. The launcher stores them, since settings here have their secrets written out."""
    run = Run(request["run"])
    checkpoint = checkpoints.choose(run, request["at"])
    record = run.record()
    pin_revisions(record.revisions)
    recipe = open_recipe(recipe_class(request["recipe"]), request["config"], checkpoint, continued=False)
    given = record.job.config.get("data", {})
    trained = DataConfig.model_construct(**{split: given.get(split) for split in ("train", *_SPLITS)})
    with after_training(split_settings(trained.patterns), run.attempts()[-1].request().submitted):
        fingerprints = recipe.prepare(_SPLITS)
    splits = [split for split in _SPLITS if recipe.size(split)]
    for key in changed_data(record.data, fingerprints):
        split = key.removeprefix("data.")
        if request["config"]["data"].get(split) != record.job.config["data"].get(split):
            continue
        change = f"{key} has changed since run {run.id} was made"
        if split == "train" and "valid" in splits and not recipe.config.data.valid:
            change += ", so what is held back of it now may have been trained on"
            splits.remove("valid")
            if not splits:
                raise UserError(f"{change}. Restore it, or add data.valid=PATH.")
            change += ", and is not scored"
        notice(f"warning: {change}.")
    if not splits:
        raise UserError(f"run {run.id} has no validation data. Add data.valid=PATH.")
    # With the run's own choices, the result is the one that it logged.
    trainings = [training for attempt in run.attempts() if (training := attempt.training()) is not None]
    choices = trainings[-1].choices if trainings else {}
    hardware = choose_hardware(recipe.config.train, None, choices)
    hardware.activate(deterministic=recipe.config.train.deterministic)
    trainer = trainer_class(hardware)(recipe, hardware)
    if recipe.config.train.micro_batch_size in ("auto", None):  # the run may have had many replicas
        trainer.micro_batch_size = min(choices.get("micro_batch_size", 1), recipe.config.train.batch_size)
    trainer.loose_state.restore(Source.of(checkpoint), hardware.device)
    recipe.before_evaluating(trainer.infer)
    results = []
    for split in splits:
        found = trainer.evaluate(split) or {}
        data = fingerprints.get(f"data.{split}", fingerprints.get("data.train", ""))
        results.append(Evaluation(step=checkpoint.step, split=split, data=data, metrics=dict(found)))
        warn_about(recipe, split, found, checkpoint.step)
    return results

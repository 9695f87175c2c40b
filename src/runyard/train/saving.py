"""What the trainer puts in a checkpoint folder, and takes out of one."""

import json
from pathlib import Path

import msgspec

from runyard.base.console import notice
from runyard.train.learner import Learner
from runyard.train.optimizers import optimizer_tensors, restore_optimizer
from runyard.train.progress import Progress
from runyard.train.sources import OPTIMIZER, PROGRESS, WEIGHTS
from runyard.train.tensor_files import read_tensors, write_tensors


def save(folder: Path, learner: Learner, progress: Progress) -> None:
    write_tensors(folder / WEIGHTS, learner.weights.stored())
    write_tensors(folder / OPTIMIZER, optimizer_tensors(learner.optimizer, learner.weights.trained))
    # The standard library's JSON keeps a side metric that is infinite; msgspec's would make it null.
    (folder / PROGRESS).write_text(json.dumps(msgspec.to_builtins(progress), indent=1))
    learner.recipe.save_assets(folder)


def restore(learner: Learner, progress: Progress) -> None:
    """The optimizer's state, from the source that gave the learner its weights."""
    source, name = learner.recipe.source, learner.recipe.config.optim.name
    if source is None or not source.continued:
        return
    if name != progress.optimizer:
        notice(f"The checkpoint was trained with {progress.optimizer}, so {name} starts with no history.")
        progress.optimizer = name
        return
    if source.has_training_state:
        moments = read_tensors([Path(source.location, OPTIMIZER)])
    else:
        moments = learner.recipe.foreign_state(source).moments
    restore_optimizer(learner.optimizer, learner.weights.trained, moments)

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


def restore(folder: Path, learner: Learner) -> Progress:
    """The weights are already in place: the learner was built from this folder."""
    progress = msgspec.convert(json.loads((folder / PROGRESS).read_bytes()), Progress)
    if (name := learner.recipe.config.optim.name) == progress.optimizer:
        restore_optimizer(learner.optimizer, learner.weights.trained, read_tensors([folder / OPTIMIZER]))
    else:
        notice(f"The checkpoint was trained with {progress.optimizer}, so {name} starts with no history.")
        progress.optimizer = name
    return progress

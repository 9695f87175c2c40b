"""Hugging Face's Trainer, and so TRL's trainers."""

from __future__ import annotations

import os
from typing import Any

from . import checkpoints
from .calls import watch
from .reports import Report, Trainings, declare_goal, report

_trainings = Trainings()
_saves_all = False  # with `save_only_model`, there is nothing to continue from


def _beginning(_handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
    global _saves_all
    _saves_all = not getattr(args, "save_only_model", False)
    checkpoints.begin(_trainings, state.global_step + 1)
    name = args.metric_for_best_model
    if name and args.greater_is_better is not None:
        declare_goal(
            name if name.startswith("eval_") else f"eval_{name}", "max" if args.greater_is_better else "min"
        )


def _ending(_handler: Any, _args: Any, state: Any, *_: Any, **__: Any) -> None:
    _trainings.end(state.global_step)


def _logging(_handler: Any, _args: Any, state: Any, _control: Any, logs: Any, **__: Any) -> Report | None:
    if not state.is_world_process_zero:
        return None
    return report("transformers", logs, _trainings.step(state.global_step))


def _saved(_result: Any, state: Any, json_path: Any) -> None:
    """The state is a checkpoint's last file, and is written before older checkpoints are deleted."""
    folder = os.path.dirname(json_path)
    if _saves_all and os.path.basename(folder) == f"checkpoint-{state.global_step}":
        checkpoints.note_checkpoint(folder, _trainings)


def patch(module: Any) -> None:
    watch(module.CallbackHandler, "on_train_begin", _beginning)
    watch(module.CallbackHandler, "on_train_end", _ending)
    watch(module.CallbackHandler, "on_log", _logging)
    watch(module.TrainerState, "save_to_json", after=_saved)
    checkpoints.continue_in(module.Trainer, "train", lambda path: {"resume_from_checkpoint": path})

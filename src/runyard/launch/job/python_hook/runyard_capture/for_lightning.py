"""Lightning, under either of its names."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import checkpoints
from .calls import watch
from .reports import Report, Steps, Trainings, as_step, declare_goal, report
from .settings import report_settings

_trainings = Trainings()
_steps = Steps()


def _next_step(trainer: Any) -> int:
    """What Lightning gives its loggers: batches that stepped, counted from 0."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def _starting_batch(connector: Any, *_: Any, **__: Any) -> None:
    """Only here is the step of a restored training settled."""
    trainer = connector.trainer
    if _trainings.is_under_way or not trainer.training:
        return
    checkpoints.begin(_trainings, _next_step(trainer))
    for callback in trainer.callbacks:
        declare_goal(getattr(callback, "monitor", None), getattr(callback, "mode", None))
    for holder in (trainer.datamodule, trainer.lightning_module):
        report_settings(dict(getattr(holder, "hparams", {})))


def _ending(connector: Any) -> None:
    if _trainings.is_under_way:
        _trainings.end(_next_step(connector.trainer) - 1)


def _logging(connector: Any, metrics: Any, step: int | None = None) -> Report | None:
    trainer = connector.trainer
    is_probe = type(trainer.logger).__name__ == "DummyLogger"  # the tuner's search for a rate or batch size
    if not metrics or is_probe or trainer.sanity_checking or not trainer.is_global_zero:
        return None
    if step is None:
        step = as_step(metrics.get("step"))
    if step is None:
        metrics, step = {"epoch": trainer.current_epoch, **metrics}, _next_step(trainer)
    return report("lightning", metrics, _trainings.step(step))


def _saved(_result: Any, callback: Any, _trainer: Any, filepath: Any) -> None:
    if not callback.save_weights_only:
        checkpoints.note_checkpoint(filepath, _trainings)


def _restoring(callback: Any, state_dict: Any) -> None:
    """A logger makes a new folder each time, and in a new folder the best score so far is forgotten."""
    folder = state_dict.get("dirpath")
    if checkpoints.continued() and folder and os.path.isdir(folder):
        callback.dirpath = folder


def patch(module: Any) -> None:
    connectors = sys.modules[f"{module.__name__}.trainer.connectors.logger_connector.logger_connector"]
    connector = getattr(connectors, "_LoggerConnector", None) or connectors.LoggerConnector
    watch(connector, "on_batch_start", _starting_batch)
    watch(connector, "log_metrics", _logging)
    watch(connector, "teardown", _ending)
    watch(module.callbacks.ModelCheckpoint, "_save_checkpoint", after=_saved)
    watch(module.callbacks.ModelCheckpoint, "load_state_dict", _restoring)
    # The script wrote this file itself, with any object among its hyperparameters.
    checkpoints.continue_in(module.Trainer, "fit", lambda path: {"ckpt_path": path, "weights_only": False})


def patch_csv_logger(module: Any) -> None:
    """Fabric, and callbacks such as LearningRateMonitor, call a logger directly."""

    def logging(_logger: Any, metrics: Any, step: int | None = None) -> Report | None:
        return report("lightning", metrics, _steps.of(step, metrics) + _trainings.offset)

    watch(module.CSVLogger, "log_metrics", logging)

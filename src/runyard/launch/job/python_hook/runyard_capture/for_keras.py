"""Keras 3, on any backend. A step is an epoch, counted from 0 as in its `History`."""

from __future__ import annotations

from typing import Any

from .calls import watch
from .reports import Report, Trainings, declare_goal, report

_trainings = Trainings()
_epoch = 0


def _starting_epoch(callbacks: Any, epoch: int, *_: Any, **__: Any) -> None:
    global _epoch
    _epoch = epoch
    if not _trainings.is_under_way:
        _trainings.begin(epoch)
        for callback in callbacks.callbacks:
            declare_goal(getattr(callback, "monitor", None), getattr(callback, "mode", None))


def _ending(*_: Any, **__: Any) -> None:
    if _trainings.is_under_way:
        _trainings.end(_epoch)


def _logging(_callback: Any, epoch: int, logs: Any = None) -> Report | None:
    return report("keras", logs or {}, _trainings.step(epoch))


def _evaluated(_callbacks: Any, logs: Any = None) -> Report | None:
    if _trainings.is_under_way:  # its values come with the epoch's
        return None
    return report(
        "keras", {f"eval/{name}": value for name, value in (logs or {}).items()}, _trainings.step(0)
    )


def patch(module: Any) -> None:
    watch(module.CallbackList, "on_train_begin", _ending)  # of one that an exception cut short
    watch(module.CallbackList, "on_epoch_begin", _starting_epoch)
    watch(module.CallbackList, "on_epoch_end", _logging)
    watch(module.History, "on_epoch_end", _logging)  # for what other callbacks have added
    watch(module.CallbackList, "on_train_end", _ending)
    watch(module.CallbackList, "on_test_end", _evaluated)

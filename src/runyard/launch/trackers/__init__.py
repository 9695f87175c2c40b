"""Copies a run's metrics and samples to other tools. It reads the run folder alone, live or afterwards."""

from typing import Protocol

import msgspec

from runyard.store.records import Values
from runyard.store.run import Run
from runyard.store.samples import Sample


class Report(msgspec.Struct):
    places: list[str] = []  # of the copies that are whole
    problems: list[str] = []


class Tracker(Protocol):
    """Is given the whole run from its first step, whatever it was given before."""

    def log(self, step: int, values: Values, time: float) -> None: ...

    def show(self, sample: Sample) -> None: ...

    def flush(self) -> None: ...

    def close(self, failed: bool) -> str:
        """Returns where the copy is."""


def open_tracker(name: str, run: Run) -> Tracker:
    """Each tracker's library is optional, so it is imported only when it is asked for."""
    if name == "wandb":
        from runyard.launch.trackers.to_wandb import WandbTracker

        return WandbTracker(run)
    from runyard.launch.trackers.to_tensorboard import TensorBoardTracker

    return TensorBoardTracker(run)

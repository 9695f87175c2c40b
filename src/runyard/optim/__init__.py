"""Optimizers and learning-rate schedules."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`MultistepAdam` is imported on first use, so that configs can load this package without torch."""
    if name == "MultistepAdam":
        from runyard.optim.multistep import MultistepAdam

        return MultistepAdam
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

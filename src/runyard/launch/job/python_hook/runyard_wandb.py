"""Makes what a W&B sweep's script gives to `wandb.log` the run's metrics, for the sweep to rank and stop by.

Like the hook that imports it, this runs in any version of Python and any environment.
"""

from __future__ import annotations

import functools
import json
from typing import Any

from runyard_imports import after_import


def _numbers(values: dict[Any, Any], prefix: str = "") -> dict[str, float]:
    """W&B names a nested value with dots."""
    found = {}
    for name, value in values.items():
        if isinstance(value, dict):
            found.update(_numbers(value, f"{prefix}{name}."))
        elif not isinstance(value, (str, bytes, bool)):
            try:
                found[f"{prefix}{name}"] = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError):  # an image, a table, a whole tensor
                continue
    return found


def _record(numbers: dict[str, float]) -> None:
    try:
        from runyard import log
    except ImportError:  # runyard reads the line from the job's output
        print(json.dumps(numbers), flush=True)
    else:
        log(numbers)


def _recording(log: Any) -> Any:
    @functools.wraps(log)
    def log_and_record(run: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(data, dict) and _numbers(data):
            _record(_numbers(data))
        return log(run, data, *arguments, **options)

    return log_and_record


def _patch(module: Any) -> None:
    module.Run.log = _recording(module.Run.log)


def install() -> None:
    after_import("wandb.sdk.wandb_run", _patch)

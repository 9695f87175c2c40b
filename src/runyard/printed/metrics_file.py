"""`metrics.json`, which a job may write in its output folder."""

import json
from pathlib import Path

from runyard.printed.report import numbers_of
from runyard.store.metrics import Row, StepCounter

NAME = "metrics.json"
_LARGEST = 10 << 20


class UnreadableMetrics(Exception):
    pass


def read_metrics_file(path: Path, steps: StepCounter, last_step: int) -> list[Row]:
    """A mapping holds the latest results, so they come at `last_step` or later. A list is a whole history."""
    if path.stat().st_size > _LARGEST:
        raise UnreadableMetrics(f"it is larger than {_LARGEST >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise UnreadableMetrics(f"line {error.lineno} is not JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableMetrics(f"it is not JSON ({error})") from None
    if isinstance(content, dict):
        row = steps.row(numbers_of(content))
        rows = [{**row, "step": max(row["step"], last_step)}]
    elif isinstance(content, list):
        history = StepCounter()
        rows = [history.row(numbers_of(item)) for item in content if isinstance(item, dict)]
    else:
        rows = []
    if content and not any(len(row) > 1 for row in rows):
        raise UnreadableMetrics("it holds no names with a number each, in a mapping or a list of mappings")
    return rows

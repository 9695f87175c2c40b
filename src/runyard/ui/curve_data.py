"""The numbers behind curves as CSV: every recorded point in view, neither thinned nor smoothed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from runyard.store.query.text import csv_text
from runyard.ui.columns import Floats
from runyard.ui.series import Axis

_ROWS_AT_ONCE = 10_000


class Recorded(NamedTuple):
    metric: str
    entry: int  # its line's place in the legend
    run: int
    steps: Floats
    x: Floats
    values: Floats


def curves_csv(recorded: list[Recorded], labels: list[str], axis: Axis) -> Iterator[str]:
    """In pieces. A value that was not finite is NaN."""
    along = {"step": [], "time": ["seconds"], "tokens": ["tokens"]}[axis]
    yield csv_text([["metric", "line", "run", "step", *along, "value"]])
    for one in recorded:
        start = csv_text([[one.metric, labels[one.entry], one.run]]).rstrip()
        columns = [one.steps, *[one.x] * len(along), one.values]
        for first in range(0, len(one.steps), _ROWS_AT_ONCE):
            texts = (map(_number, column[first : first + _ROWS_AT_ONCE].tolist()) for column in columns)
            yield "".join(f"{start},{','.join(row)}\r\n" for row in zip(*texts, strict=True))


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else repr(value).removesuffix(".0")

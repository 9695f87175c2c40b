"""What one line reports: its values, and the counters that place them."""

import ast
import contextlib
import functools
import json
import math
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from runyard.printed.layout import COUNTERS, Slot, layout_of
from runyard.printed.names import (
    BEST,
    SPLITS,
    STEPS,
    in_split,
    is_everyday,
    is_telling,
    role_of,
    split_in,
    squeezed,
)
from runyard.printed.numbers import TOKEN, Quantity, number_in, quantity_in, unwrapped
from runyard.spec.values import flatten

_LARGEST = 2**62
_TIME_UNITS = ("s", "ms", "us", "sec", "secs", "dB")  # not minutes, which seconds may follow
_SIZE_UNITS = ("MB", "GB", "MiB", "GiB", "G", "M")
_ROUNDED = {"K": 1000, "k": 1000, "M": 1_000_000}
_BARE_NAN = re.compile(r"(?<=[:\[,] )(-?(?:nan|inf))(?=\s*[,}\]])")
_BEST = re.compile(rf"\b{BEST}\b", re.IGNORECASE)
_HTTP_ERRORS = range(400, 600)
_LETTERS = re.compile(r"[A-Za-z]+")
_SPLIT_KEYS = ("split", "phase", "mode", "stage")
_CLASSES = ("class", "Class")
_LENGTHS = (STEPS.index("steps"), STEPS.index("timesteps"))  # beside an episode, they may be its own
_MOST_NUMBERS = 2000
_LONGEST_CACHED = 4096
_LONGEST_MAPPING = 1 << 14  # Python's parser takes far more memory than the text


@dataclass(slots=True)
class Report:
    values: dict[str, float] = field(default_factory=dict)
    means: dict[str, float] = field(default_factory=dict)  # as in `loss 0.4 (0.5)`
    step: int | None = None
    total: int | None = None  # of the steps, if the line says
    rounded_to: int = 1  # 1000 for `step 12K`
    step_rank: int = 1000  # lower for a counter that is more surely the run's step
    in_epoch: bool = False  # the counter is of batches, so it starts again
    epoch: float | None = None
    split: str = ""
    is_explicit: bool = False  # nothing but `name=value`, or a mapping
    is_mapping: bool = False
    is_redrawn: bool = False  # on a progress bar, whose newest value for a step is the right one

    def count(self, name: str, quantity: Quantity) -> bool:
        """Take a counter. False if the value cannot be one."""
        value, role = quantity.value, role_of(name) if name else "batch"
        if not 0 <= value < _LARGEST or (quantity.unit and (quantity.unit not in _ROUNDED or role != "step")):
            return False
        if role == "epoch":
            if self.epoch is None or name.lower() == "epoch":
                self.epoch = value
            return True
        scale = _ROUNDED.get(quantity.unit, 1)
        if value * scale != int(value * scale) or not (name or quantity.total):
            return False
        if (rank := _rank_of(name)) < self.step_rank:
            self.step, self.total, self.step_rank = int(value * scale), quantity.total, rank
            self.rounded_to = scale if isinstance(value, int) else max(1, scale // 10)
            self.in_epoch = role == "batch"
        return True

    def add(self, name: str, value: float) -> None:
        role = role_of(name)
        if role not in COUNTERS or (self.count(name, Quantity(value)) and role == "epoch"):
            self.values[name] = value

    def use_means(self) -> None:
        """An evaluation's result is the mean over its batches."""
        self.values |= self.means

    def put_in(self, split: str) -> None:
        self.values = {in_split(name, split): value for name, value in self.values.items()}

    @property
    def is_evaluation(self) -> bool:
        results = [split_in(name) for name in self.values if role_of(name) == "result"]
        return bool(results) and all(split in ("valid", "test") for split in results)


@functools.lru_cache(maxsize=256)
def _rank_of(name: str) -> int:
    whole = squeezed(name)
    return STEPS.index(whole) if whole in STEPS else len(STEPS) + (not name)


def report_in(line: str) -> Report:
    line = unwrapped(line)
    start, end = line.find("{"), line.rfind("}")
    if 0 <= start < end and (mapping := _mapping_in(line[start : end + 1])) is not None:
        label = line[:start].strip()
        report = _pairs_in(f"{label} | 0")  # the number makes the last words a label
        report.is_explicit, report.is_mapping = not label, True
        said = (SPLITS.get(str(mapping.get(key)).lower()) for key in _SPLIT_KEYS)
        report.split = next(filter(None, said), report.split)
        values = numbers_of(mapping)
        if _BEST.search(label) and report.step is None and report.epoch is None:
            values = {f"best_{name}": value for name, value in values.items()}
        for name, value in values.items():
            report.add(in_split(name, report.split), value)
        return report
    if "=" in line or line.startswith("[") or any(map(is_telling, _LETTERS.findall(line))):
        return _pairs_in(line)
    return Report()


def numbers_of(mapping: dict[Any, Any]) -> dict[str, float]:
    """By dotted name. A number in quotes counts, as Hugging Face's Trainer prints them."""
    found = {}
    for name, value in flatten(mapping).items():
        if type(value) is float:
            found[str(name)] = value
        elif type(value) in (int, str) and (number := number_in(str(value).strip())) is not None:
            found[str(name)] = number
    return found


def _mapping_in(text: str) -> dict[Any, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        return dict(json.loads(text if '"' in text else text.replace("'", '"')))
    if len(text) < _LONGEST_MAPPING:
        failures = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with contextlib.suppress(*failures), warnings.catch_warnings(action="ignore"):
            content = ast.literal_eval(_BARE_NAN.sub(r"'\1'", text))
            return content if isinstance(content, dict) else None
    return None


def _pairs_in(line: str) -> Report:
    parts = TOKEN.split(line)
    if len(parts) > 2 * _MOST_NUMBERS:
        return Report()
    find_layout = layout_of if len(line) < _LONGEST_CACHED else layout_of.__wrapped__
    tokens, layout = parts[1::2], find_layout(tuple(parts[::2]))
    report = Report(split=layout.split, is_explicit=not layout.has_prose)
    for slot in layout.slots:
        if (quantity := quantity_in(tokens[slot.place])) is None:
            continue
        if slot.role in COUNTERS:
            if report.count(slot.name, quantity) and slot.role == "epoch":
                report.values[slot.name if slot.joint == "=" else slot.name.lower()] = quantity.value
            continue
        second = (
            quantity_in(tokens[slot.place + 1]) if slot.has_bracket and slot.place + 1 < len(tokens) else None
        )
        if second is not None and quantity.total is not None and second.unit == "%":  # `97/100 (97%)`
            quantity = second
        is_whole = type(quantity.value) is int
        if is_whole and _is_error_code(slot, quantity, report):
            continue
        if _is_value(slot, quantity) and not (
            is_whole and "," in tokens[slot.place]
        ):  # `1,234` may be a list
            report.values[slot.name] = quantity.value
            report.is_explicit &= slot.joint == "="
            if second is not None and second.unit == quantity.unit and second.total is None:
                report.means[slot.name] = second.value
    if any(type(report.values.get(name)) is int for name in _CLASSES):  # one class's score is not the model's
        return Report()
    if "episode" in map(str.lower, report.values) and report.step_rank in _LENGTHS:
        report.step, report.total = None, None
    return report


def _is_error_code(slot: Slot, quantity: Quantity, report: Report) -> bool:
    if slot.joint == "=" or quantity.unit or not slot.name.lower().endswith("error"):
        return False
    is_counted = report.step is not None or report.epoch is not None
    return is_everyday(slot.name) and (not is_counted or quantity.value in _HTTP_ERRORS)


def _is_value(slot: Slot, quantity: Quantity) -> bool:
    if quantity.total is not None:
        return False
    if quantity.unit not in ("", "%"):
        is_timed = quantity.unit in _TIME_UNITS and (slot.role != "result" or quantity.unit == "dB")
        if not is_timed and not (slot.role == "timing" and quantity.unit in _SIZE_UNITS):
            return False
    if slot.joint != " ":
        return True
    if slot.role == "result":
        return slot.is_bounded or isinstance(quantity.value, float)
    return slot.is_bounded and math.isfinite(quantity.value)  # not `number of nan steps`

"""Reads texts with their labels, and holds some back. Nothing here depends on the order of the rows."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runyard.base.errors import UserError, did_you_mean
from runyard.data.formats import Row, read_rows
from runyard.data.holdout import content_key, held_back, share_of
from runyard.recipes.classifier.config import ClassifierData

MOST_CLASSES = 10_000
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}")
_DECIMAL = re.compile(r"-?\d+[.,]\d+([eE][+-]?\d+)?")  # pandas writes 1.0 in a column that had gaps
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|count|average):?", re.IGNORECASE)


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: str

    @property
    def key(self) -> int:
        return content_key(json.dumps(self.texts).encode())


def read_examples(files: Sequence[Path], data: ClassifierData, known: Sequence[str] | None) -> list[Example]:
    """With `known`, any other label is refused."""
    examples, spellings = [], {label.casefold(): label for label in known or ()}
    totals: list[tuple[str, str]] = []  # the place and label of each row that begins like a total
    for file in files:
        for row in read_rows(file, [*data.text_columns, data.label], data.encoding):
            label = _label(row, data.label)
            if known is not None and label.casefold() not in spellings:
                raise UserError(
                    f"{row.place}: the model has no class '{label[:60]}'. {did_you_mean(label, known)}"
                )
            if (first := spellings.setdefault(label.casefold(), label)) != label:
                raise UserError(
                    f"{row.place}: the label '{label}' is elsewhere spelt '{first}'. Use one of them."
                )
            if len(spellings) > MOST_CLASSES:
                raise UserError(
                    f"{row.place}: '{data.label}' has over {MOST_CLASSES:,} classes. Check data.label."
                )
            texts = tuple(row.text(column).strip() for column in data.text_columns)
            if not any(texts):
                raise UserError(f"{row.place}: '{data.text}' is empty. Fill it in, or remove the row.")
            examples.append(Example(texts, label))
            if known is None and _begins_like_a_total(row):
                totals.append((row.place, label))
    sizes = Counter(example.label for example in examples)
    for place, label in totals:
        if sizes[label] == 1:
            raise UserError(
                f"{place}: this row looks like a spreadsheet's total, and would make '{label[:60]}' a class "
                "of its own. Remove it."
            )
    if not examples:
        raise UserError(f"{files[0]} has no rows.")
    return sorted(examples, key=lambda example: (example.key, example.label))


def classes_of(examples: Sequence[Example], column: str) -> list[str]:
    """Numbers come in their own order, so that the label 2 of 0 to 10 is the model's class 2."""
    labels = {example.label for example in examples}
    if len(labels) == 1:
        raise UserError(f"every row has the label '{labels.pop()}', so there is nothing to learn.")
    if len(labels) == len(examples) > 20:
        raise UserError(
            f"no two rows have the same '{column}'. Name the classes' column with data.label=NAME."
        )
    return sorted(labels, key=int) if all(map(_WHOLE_NUMBER.fullmatch, labels)) else sorted(labels)


def split(
    examples: Sequence[Example], fraction: float, *, at_end: bool = False
) -> tuple[list[Example], list[Example]]:
    """Each class gives its share to validation, and a text that is repeated is on one side only."""
    keys, by_class, held = [example.key for example in examples], defaultdict(list), set()
    for key, example in zip(keys, examples, strict=True):
        by_class[example.label].append(key)
    for own in map(np.array, by_class.values()):
        chosen = own[len(own) - share_of(len(own), fraction) :] if at_end else own[held_back(own, fraction)]
        held.update(chosen.tolist())
    return (
        [example for key, example in zip(keys, examples, strict=True) if key not in held],
        [example for key, example in zip(keys, examples, strict=True) if key in held],
    )


def _begins_like_a_total(row: Row) -> bool:
    cells = (value.strip() for value in row.values.values() if isinstance(value, str))
    return _TOTAL.fullmatch(next(filter(None, cells), "")) is not None


def _label(row: Row, column: str) -> str:
    value = row.values[column]
    if isinstance(value, list | dict):
        raise UserError(f"{row.place}: '{column}' must be one class, as a name or a whole number.")
    if value is None or value != value or not (label := unicodedata.normalize("NFKC", str(value)).strip()):
        raise UserError(f"{row.place}: '{column}' is empty. Label the row, or remove it.")
    if _DECIMAL.fullmatch(label) and (number := float(label.replace(",", "."))).is_integer():
        return str(int(number))
    if isinstance(value, float):
        raise UserError(
            f"{row.place}: '{column}' is {value}, which is a score and not a class. "
            "Use names or whole numbers as labels."
        )
    return label.lower() if label.lower() in ("true", "false") else label  # each format spells these its way

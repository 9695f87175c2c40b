"""Divides the samples that a user's own recipe has read into training and validation samples."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runyard.base.console import notice_once
from runyard.base.errors import UserError
from runyard.data.holdout import held_places, share_of

_PROBES = 32  # pairs of neighbours that are compared
_DEPTH, _FIELDS = 3, 32  # how much of a sample is looked at
_LEAST_OVERLAP = 2
_ARRAYS = ("ndarray", "Tensor", "DataFrame", "Series")  # by name, so that no library is imported
_ASK = "Give data.valid, or say which to hold back for validation: data.valid_from=end, or spread."

Fields = dict[tuple[Any, ...], NDArray[Any]]
Pairs = Sequence[tuple[NDArray[Any], NDArray[Any]]]  # one field of neighbouring samples


def divide(whole: Any, fraction: float, valid_from: str) -> tuple[Any, Any]:
    """The samples to train on, and those that are held back."""
    kept = max(1, len(whole) - math.ceil(len(whole) * fraction))
    if kept == len(whole) or valid_from == "end" or (valid_from == "auto" and _is_one_series(whole)):
        return whole[:kept], whole[kept:]
    held = held_places(len(whole), share_of(len(whole), fraction), fraction, at_end=False)
    return _part(whole, np.flatnonzero(~held)), _part(whole, np.flatnonzero(held))


class _Part(Sequence[Any]):
    """Some of a sequence that may be larger than memory."""

    def __init__(self, whole: Any, places: NDArray[np.intp]) -> None:
        self._whole, self._places = whole, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        places = self._places[index]
        return _in_memory(self._whole, places) if places.ndim else self._whole[int(places)]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the training and validation samples are views without `{name}`. For slices of what `read` "
            "returns, add data.valid_from=end, or give data.valid."
        )


def _part(whole: Any, places: NDArray[np.intp]) -> Any:
    """Of the type that the recipe knows, unless that would read all of a lazy sequence."""
    is_lazy = type(whole).__name__ not in ("list", "tuple", *_ARRAYS)
    return _Part(whole, places) if is_lazy else _in_memory(whole, places)


def _in_memory(whole: Any, places: NDArray[np.intp]) -> Any:
    if type(whole).__name__ in ("memmap", *_ARRAYS):
        return getattr(whole, "iloc", whole)[places]
    return [whole[place] for place in places.tolist()]


def _is_one_series(whole: Any) -> bool:
    """Whether samples from all over would tear a stream apart, or be trained on within other windows."""
    if isinstance(whole, str | bytes):
        return True
    samples = getattr(whole, "iloc", whole)
    starts = sorted({(len(whole) - 2) * probe // (_PROBES - 1) for probe in range(_PROBES)})
    pairs = [(_fields(samples[start]), _fields(samples[start + 1])) for start in starts]
    shared = [key for key in pairs[0][0] if all(key in sample for pair in pairs for sample in pair)]
    columns = {key: [(first[key], second[key]) for first, second in pairs] for key in shared}
    bare = [value for pair in columns.get((), ()) for value in pair]
    if _are_tokens([samples[place] for place in {*starts, *(start + 1 for start in starts)}]):
        return True
    if bare and all(value.size == 1 and value.dtype.kind in "iuf" for value in bare):
        numbers = [value.item() for value in bare]
        if numbers[0] < numbers[-1] and (np.diff(numbers[::2]) >= 0).all():
            raise UserError(f"the samples are rising numbers, as of windows or of sorted rows. {_ASK}")
        return True
    if not any(map(_overlap, columns.values())):
        if _changes_slowly(columns.get((), ())):
            raise UserError(f"neighbouring samples are alike, as in a time series or in sorted rows. {_ASK}")
        return False
    if any(map(_is_sorted_by, columns.values())):
        raise UserError(f"the samples are overlapping windows, and seem to be sorted by class. {_ASK}")
    notice_once("The samples are overlapping windows, so the last ones are held back for validation.")
    return True


def _are_tokens(samples: Sequence[Any]) -> bool:
    """The characters or words of a running text, which unlike those of a list come again and again."""
    if not all(isinstance(sample, str) and len(sample.split()) <= 1 for sample in samples):
        return False
    return all(len(sample) == 1 for sample in samples) or len(set(samples)) < 0.9 * len(samples)


def _changes_slowly(pairs: Pairs) -> bool:
    """Whether bare rows of measurements are far closer to their neighbours than to other rows."""
    rows = [row for pair in pairs for row in pair]
    if len(pairs) < _PROBES or any(row.dtype.kind != "f" or row.shape != rows[0].shape for row in rows):
        return False
    first, second = np.stack(rows[::2]), np.stack(rows[1::2])
    strangers = np.roll(second, len(pairs) // 3, axis=0)
    return bool(np.abs(first - second).mean() < 0.5 * np.abs(first - strangers).mean())


def _fields(sample: Any) -> Fields:
    return dict(itertools.islice(_leaves(sample, ()), _FIELDS))


def _leaves(value: Any, key: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], NDArray[Any]]]:
    """Each number, text and array in a sample. A short list is both an array and its items."""
    if isinstance(value, str | bytes):
        yield key, np.array(list(value))
        yield (*key, "whole"), np.array(value)
        return
    is_list = isinstance(value, list | tuple)
    if is_list or isinstance(value, int | float) or hasattr(value, "__array__"):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # ragged, or of a type NumPy lacks
            if (array := np.asarray(value)).dtype != object:
                yield key, array
    if len(key) < _DEPTH and not hasattr(value, "__array__"):
        named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for name, item in enumerate(value if len(value) <= 4 else ()) if is_list else named.items():
            yield from _leaves(item, (*key, name))


def _overlap(pairs: Pairs) -> bool:
    """Most neighbours continue one another at one shift, and samples that are far apart do not."""
    half = len(pairs) // 2
    strangers = [(first, pairs[index - half][1]) for index, (first, _) in enumerate(pairs)]
    for axis in range(min(array.ndim for pair in pairs for array in pair)):
        shifts = (shift for pair in pairs[:: max(1, len(pairs) // 4)] for shift in _shifts(*pair, axis))
        for shift in set(shifts):
            near, far = (sum(_continues(*pair, axis, shift) for pair in each) for each in (pairs, strangers))
            if near - far > half:
                return True
    return False


def _shifts(first: NDArray[Any], second: NDArray[Any], axis: int) -> Iterator[int]:
    """The few smallest at which the second continues the first."""
    shifts = range(1, first.shape[axis] - _LEAST_OVERLAP + 1) if first.shape == second.shape else ()
    return itertools.islice((shift for shift in shifts if _continues(first, second, axis, shift)), 3)


def _continues(first: NDArray[Any], second: NDArray[Any], axis: int, shift: int) -> bool:
    tail, head = first.swapaxes(0, axis)[shift:], second.swapaxes(0, axis)[:-shift]
    if tail.shape != head.shape or not np.array_equal(tail[:1], head[:1]):
        return False
    return np.array_equal(tail, head) and bool((tail != tail[:1]).any())  # padding is alike everywhere


def _is_sorted_by(pairs: Pairs) -> bool:
    """Whether this is a label that neighbours share, and whose last value is missing from the first half."""
    if any(array.ndim for pair in pairs for array in pair):
        return False
    labels = [first.item() for first, second in pairs if first.item() == second.item()]
    return len(labels) > 0.75 * len(pairs) and labels[-1] not in labels[: len(labels) // 2]

"""A metrics file as arrays, read quickly and only once however it grows."""

import contextlib
import math
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from runyard.store.metrics import TIME, is_value, parse_row

Floats = NDArray[np.float64]

_CHUNK = 1 << 20
_FIRST_CHUNK = 1 << 14  # read line by line, to learn the names
_MOST_FIELDS = 64  # past this, rows are mostly empty, and a field for every name costs more than it saves
_PACKED_FLOAT = 9  # bytes: a marker, then the number
_ABSENT = math.inf  # JSON cannot hold it


class Points(NamedTuple):
    """One metric's reports. A value is NaN where it was not finite, and a time where none was recorded."""

    steps: Floats
    values: Floats
    times: Floats

    @classmethod
    def joined(cls, parts: list["Points"]) -> "Points":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, chosen: NDArray[Any] | slice) -> "Points":
        return Points(self.steps[chosen], self.values[chosen], self.times[chosen])


class Columns:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._parts: dict[str, list[Points]] = {}
        self._known: _KnownNames | None = None
        self.bytes_read = 0
        self.size = 0  # in points

    def names(self) -> list[str]:
        return list(self._parts)

    def points(self, name: str) -> Points:
        self._parts[name] = [Points.joined(self._parts[name])]
        return self._parts[name][0]

    def advance(self) -> None:
        for chunk in self._new_lines():
            try:
                found = self._known.decode(chunk) if self._known else _decode_any(chunk)
            except (msgspec.DecodeError, UnicodeDecodeError):  # a new name, or a damaged line
                found = _decode_any(chunk)
            known = len(self._parts)
            for name, points in found.items():
                self._parts.setdefault(name, []).append(points)
                self.size += len(points.steps)
            if len(self._parts) > known:
                self._known = None
                with contextlib.suppress(ValueError):  # a struct's names cannot hold a quote or a backslash
                    self._known = _KnownNames(self.names()) if len(self._parts) <= _MOST_FIELDS else None

    def _new_lines(self) -> Iterator[bytes]:
        """Whole lines only: a half-written one waits for its end."""
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self.bytes_read)
            while chunk := file.read(_CHUNK if self._parts else _FIRST_CHUNK) + file.readline():
                whole = chunk[: chunk.rfind(b"\n") + 1]
                self.bytes_read += len(whole)
                yield whole
                if len(whole) < len(chunk):
                    return


class _KnownNames:
    """Decodes rows that hold no other names, several times faster than dicts would."""

    def __init__(self, names: list[str]) -> None:
        self._names, keys = names, ["step", TIME, *names]
        self._fields = [f"field{place}" for place in range(len(keys))]
        kinds = [(float,), (float, math.nan), *[(float | None, _ABSENT)] * len(names)]
        row = msgspec.defstruct(
            "Row",
            [(field, *kind) for field, kind in zip(self._fields, kinds, strict=True)],  # type: ignore[misc]
            rename=dict(zip(self._fields, keys, strict=True)),
            forbid_unknown_fields=True,
            gc=False,
        )
        self._decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(row)
        self._width = len(msgspec.msgpack.encode(row(0.0)))
        sizes = [len(msgspec.msgpack.encode(key)) + _PACKED_FLOAT for key in keys]
        self._offsets = [self._width - sum(sizes[place + 1 :]) - 8 for place in range(len(keys))]

    def decode(self, chunk: bytes) -> dict[str, Points]:
        if not (rows := self._decoder.decode_lines(chunk)):
            return {}
        steps, times, *columns = self._columns(rows)
        found = {}
        for name, values in zip(self._names, columns, strict=True):
            if (present := values != _ABSENT).any():
                points = Points(steps, values, times)
                found[name] = points if present.all() else points.where(present)
        return found

    def _columns(self, rows: list[Any]) -> list[Floats]:
        """In MessagePack, rows of floats are equally long, so numpy can stride over them."""
        packed, count = msgspec.msgpack.encode(rows), len(rows)
        if (header := len(packed) - count * self._width) < 0:  # a null has shortened a row
            return [np.fromiter(map(operator.attrgetter(one), rows), float, count) for one in self._fields]
        views = (np.ndarray(count, ">f8", packed, header + at, (self._width,)) for at in self._offsets)
        return [view.astype(float) for view in views]


def _decode_any(chunk: bytes) -> dict[str, Points]:
    found: dict[str, list[tuple[float, float | None, float | None]]] = {}
    for row in filter(None, map(parse_row, chunk.split(b"\n"))):
        step, time = row.pop("step"), row.pop(TIME, None)
        for name, value in row.items():
            if is_value(step) and is_value(value):
                found.setdefault(name, []).append((step, value, time if is_value(time) else None))
    return {name: Points(*np.array(rows, np.float64).T) for name, rows in found.items()}

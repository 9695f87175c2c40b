"""A metrics file as arrays, read quickly and only once however it grows."""

import math
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from runyard.store.metrics import TIME, parse_row

Floats = NDArray[np.float64]

_CHUNK = 1 << 20
_FIRST_CHUNK = 1 << 14  # read line by line, to learn the names
_MOST_FIELDS = 64  # past this, rows are mostly empty, and a field for every name costs more than it saves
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
        self._decoder: msgspec.json.Decoder[Any] | None = None
        self.bytes_read = 0
        self.size = 0  # in points
        self.first_step = math.inf

    def names(self) -> list[str]:
        return list(self._parts)

    def points(self, name: str) -> Points:
        self._parts[name] = [Points.joined(self._parts[name])]
        return self._parts[name][0]

    def advance(self) -> None:
        for chunk in self._new_lines():
            try:
                found = self._decode_known(chunk) if self._decoder else self._decode_any(chunk)
            except (msgspec.DecodeError, UnicodeDecodeError):  # a new name, or a damaged line
                found = self._decode_any(chunk)
            known = len(self._parts)
            for name, points in found.items():
                self._parts.setdefault(name, []).append(points)
                self.size += len(points.steps)
                self.first_step = min(self.first_step, points.steps.min())
            if len(self._parts) > known:
                self._decoder = _decoder_for(self.names())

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

    def _decode_known(self, chunk: bytes) -> dict[str, Points]:
        """Structs decode several times faster than dicts."""
        assert self._decoder is not None
        rows = self._decoder.decode_lines(chunk)

        def column(field: str) -> Floats:
            return np.fromiter(map(operator.attrgetter(field), rows), np.float64, len(rows))

        steps, times, found = column("step"), column("time"), {}
        for place, name in enumerate(self._parts):
            points = Points(steps, column(f"m{place}"), times)
            if (present := points.values != _ABSENT).any():
                found[name] = points if present.all() else points.where(present)
        return found

    @staticmethod
    def _decode_any(chunk: bytes) -> dict[str, Points]:
        found: dict[str, list[tuple[float, float | None, float | None]]] = {}
        for row in filter(None, map(parse_row, chunk.split(b"\n"))):
            step, time = row.pop("step"), row.pop(TIME, None)
            for name, value in row.items():
                if _is_value(step) and _is_value(value):
                    found.setdefault(name, []).append((step, value, time if _is_value(time) else None))
        return {name: Points(*np.array(rows, np.float64).T) for name, rows in found.items()}


def _is_value(value: Any) -> bool:
    return value is None or type(value) is float or (type(value) is int and abs(value) < 1e308)


def _decoder_for(names: list[str]) -> msgspec.json.Decoder[Any] | None:
    if len(names) > _MOST_FIELDS:
        return None
    fields = {f"m{place}": name for place, name in enumerate(names)}
    try:
        row = msgspec.defstruct(
            "Row",
            [("step", int), ("time", float, math.nan), *((field, float | None, _ABSENT) for field in fields)],
            rename={"time": TIME, **fields},
            forbid_unknown_fields=True,
            gc=False,
        )
    except ValueError:  # a name with a quote, a backslash or a control character
        return None
    return msgspec.json.Decoder(row)

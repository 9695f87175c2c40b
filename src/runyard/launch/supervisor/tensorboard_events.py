"""Reads the scalars in a TensorBoard event file while it is still being written."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from runyard.base.tensorflow_wire import WireError, fields, integers, masked_crc, parts

Scalar = tuple[int, str, float]

# Field numbers in TensorBoard's Event, Summary, Summary.Value and TensorProto.
_STEP, _SUMMARY, _VALUE = 2, 5, 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_FORMATS = {1: "<f", 2: "<d"}  # by dtype

_LARGEST_SCALAR_EVENT = 1 << 20  # larger ones hold pictures or graphs
_BATCH = 1000


def read_scalars(path: Path, offset: int) -> Iterator[tuple[list[Scalar], int]]:
    """Batches of scalars from `offset` on, each with the offset to go on from."""
    batch: list[Scalar] = []
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(offset)
        while len(header := file.read(12)) == 12 and _matches(header[:8], header[8:]):
            length = int.from_bytes(header[:8], "little")
            if length > _LARGEST_SCALAR_EVENT:
                file.seek(length + 4, 1)
            elif _matches(payload := file.read(length), file.read(4)):
                with contextlib.suppress(WireError):
                    batch += _scalars_in(memoryview(payload))
            else:
                break
            offset = file.tell()
            if len(batch) >= _BATCH:
                yield batch, offset
                batch = []
    yield batch, offset


def _matches(content: bytes, checksum: bytes) -> bool:
    return masked_crc(content).to_bytes(4, "little") == checksum


def _scalars_in(event: memoryview) -> Iterator[Scalar]:
    step = integers(event).get(_STEP, 0)
    for value in (value for summary in parts(event, _SUMMARY) for value in parts(summary, _VALUE)):
        found = dict(fields(value))
        tag, simple, tensor = found.get(_TAG), found.get(_SIMPLE_VALUE), found.get(_TENSOR)
        if not isinstance(tag, memoryview) or step >= 2**63:
            continue
        name = bytes(tag).decode(errors="replace")
        if isinstance(simple, int):
            yield step, name, _shortest(struct.unpack("<f", struct.pack("<I", simple))[0])
        elif isinstance(tensor, memoryview) and (layout := _FORMATS.get(integers(tensor).get(_DTYPE, 0))):
            content = b"".join(
                part for number in (_CONTENT, _FLOATS, _DOUBLES) for part in parts(tensor, number)
            )
            if len(content) == struct.calcsize(layout):
                (number,) = struct.unpack(layout, content)
                yield step, name, _shortest(number) if layout == "<f" else number


def _shortest(single: float) -> float:
    """0.1 in place of 0.10000000149011612."""
    return float(f"{single:.7g}")

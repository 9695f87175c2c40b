"""The scalars, pictures and texts in a TensorBoard event file that is still being written."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from runyard.base.tensorflow_wire import WireError, fields, integers, masked_crc, parts

Value = tuple[int, str, float | str | bytes]

# Field numbers in TensorBoard's Event, Summary, Value, Image, SummaryMetadata and TensorProto.
_STEP, _SUMMARY, _VALUE = 2, 5, 1
_TAG, _SIMPLE_VALUE, _IMAGE, _TENSOR, _METADATA = 1, 2, 4, 8, 9
_ENCODED = 4
_PLUGIN, _PLUGIN_NAME = 1, 1
_DTYPE, _CONTENT, _FLOATS, _DOUBLES, _STRINGS = 1, 4, 5, 6, 8
_FORMATS = {1: "<f", 2: "<d"}  # by dtype

_LARGEST_EVENT = 16 << 20
_BATCH_BYTES = 1 << 16


def read_values(path: Path, offset: int, end: int, text_tags: set[str]) -> Iterator[tuple[list[Value], int]]:
    """Batches of values, each with the offset to go on from. Only a tag's first event need say it is text."""
    batch: list[Value] = []
    with path.open("rb") as file:
        began = file.seek(offset)
        while offset < end and len(header := file.read(12)) == 12 and _matches(header[:8], header[8:]):
            length = int.from_bytes(header[:8], "little")
            if offset + length > end:
                break
            if length > _LARGEST_EVENT:
                file.seek(length + 4, 1)
            elif _matches(payload := file.read(length), file.read(4)):
                with contextlib.suppress(WireError):
                    batch += _values_in(memoryview(payload), text_tags)
            else:
                break
            offset = file.tell()
            if offset - began >= _BATCH_BYTES:
                yield batch, offset
                batch, began = [], offset
    yield batch, offset


def _matches(content: bytes, checksum: bytes) -> bool:
    return masked_crc(content).to_bytes(4, "little") == checksum


def _values_in(event: memoryview, text_tags: set[str]) -> Iterator[Value]:
    step = integers(event).get(_STEP, 0)
    for value in (value for summary in parts(event, _SUMMARY) for value in parts(summary, _VALUE)):
        found = dict(fields(value))
        tag, simple, tensor = found.get(_TAG), found.get(_SIMPLE_VALUE), found.get(_TENSOR)
        if not isinstance(tag, memoryview) or step >= 2**63:
            continue
        name = bytes(tag).decode(errors="replace")
        if isinstance(simple, int):
            yield step, name, _shortest(struct.unpack("<f", struct.pack("<I", simple % 2**32))[0])
        elif isinstance(tensor, memoryview):
            plugins = (plugin for metadata in parts(value, _METADATA) for plugin in parts(metadata, _PLUGIN))
            if any(b"text" in parts(plugin, _PLUGIN_NAME) for plugin in plugins):
                text_tags.add(name)
            if (content := _content_of(tensor, is_text=name in text_tags)) is not None:
                yield step, name, content
        else:
            encoded = (part for image in parts(value, _IMAGE) for part in parts(image, _ENCODED))
            yield from ((step, name, bytes(part)) for part in encoded)


def _content_of(tensor: memoryview, *, is_text: bool) -> float | str | bytes | None:
    if layout := _FORMATS.get(integers(tensor).get(_DTYPE, 0)):
        content = b"".join(part for number in (_CONTENT, _FLOATS, _DOUBLES) for part in parts(tensor, number))
        if len(content) != struct.calcsize(layout):
            return None
        (number,) = struct.unpack(layout, content)
        return _shortest(number) if layout == "<f" else float(number)
    strings = parts(tensor, _STRINGS)
    if is_text:
        return b"\n".join(strings).decode(errors="replace")
    return next((data for data in map(bytes, strings) if data.startswith(b"\x89PNG")), None)  # after its size


def _shortest(single: float) -> float:
    """0.1 in place of 0.10000000149011612."""
    return float(f"{single:.7g}")

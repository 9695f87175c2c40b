"""The protocol-buffer fields and the checksum that TensorFlow's record files and checkpoints share.

The few messages needed have a handful of fields, so reading them here saves shipping TensorFlow's schemas.
"""

from collections.abc import Iterator

import google_crc32c


class WireError(ValueError):
    """Bytes that do not follow the format."""


def masked_crc(*parts: bytes) -> int:
    """The CRC-32C of the parts joined, rotated and offset as TensorFlow stores it."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise WireError("a number is cut off")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number and value: an unsigned integer, or the bytes of a string, list or message."""
    position = 0
    while position < len(message):
        tag, position = read_varint(message, position)
        number, kind = divmod(tag, 8)
        if kind == 0:
            value, position = read_varint(message, position)
            yield number, value
            continue
        if kind == 2:
            size, position = read_varint(message, position)
        elif kind in (1, 5):
            size = 8 if kind == 1 else 4
        else:
            raise WireError("a field has an unknown type")
        content = message[position : position + size]
        if len(content) < size:
            raise WireError("a field runs past the end of its message")
        position += size
        yield number, content if kind == 2 else int.from_bytes(content, "little")


def parts(message: memoryview, number: int) -> list[memoryview]:
    """The strings or messages in field `number`."""
    return [value for found, value in fields(message) if found == number and not isinstance(value, int)]


def integers(message: memoryview) -> dict[int, int]:
    """The integer fields by number. One that is absent stands for 0."""
    return {number: value for number, value in fields(message) if isinstance(value, int)}

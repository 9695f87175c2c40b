"""TFRecord files of `tf.train.Example` messages whose feature `text` lists one document's ids."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from runyard.base.errors import UserError
from runyard.base.tensorflow_wire import WireError, fields, masked_crc, parts, varint
from runyard.data.formats.ids import PIECE, Document, Ids, pieces

FEATURE = b"text"
MOST_IDS_IN_A_RECORD = 1 << 28  # at five bytes each, still within the 2 GiB that TensorFlow can parse
_LARGEST_RECORD = 2**31


def read(path: Path, file: IO[bytes]) -> Iterator[Document]:
    for number in itertools.count(1):
        place = f"{path}, record {number:,}"
        if (payload := _read_record(file, place)) is None:
            return
        yield _example_ids(memoryview(payload), place)


def write(file: IO[bytes], documents: Iterable[Ids]) -> None:
    for ids in documents:
        for start in range(0, len(ids), MOST_IDS_IN_A_RECORD):
            payload = [_encode_varints(piece) for piece in pieces(ids[start : start + MOST_IDS_IN_A_RECORD])]
            feature = _field(3, _field(1, payload))  # Feature.int64_list, Int64List.value
            entry = [*_field(1, [FEATURE]), *_field(2, feature)]
            payload = _field(1, _field(1, entry))  # Example.features, Features.feature
            length = struct.pack("<Q", sum(map(len, payload)))
            file.writelines([length, _checksum(length), *payload, _checksum(*payload)])


def _read_record(file: IO[bytes], place: str) -> bytes | None:
    if not (header := file.read(12)):
        return None
    if len(header) < 12:
        raise UserError(f"{place}: the file is cut off.")
    if _checksum(header[:8]) != header[8:]:
        raise UserError(
            f"{place}: the checksum of its length is wrong; the file is damaged or not TFRecords."
        )
    if (length := int.from_bytes(header[:8], "little")) > _LARGEST_RECORD:
        raise UserError(f"{place}: it claims {length:,} bytes, and a record holds at most 2 GiB.")
    payload, stored = file.read(length), file.read(4)
    if len(stored) < 4:
        raise UserError(f"{place}: the file is cut off.")
    if _checksum(payload) != stored:
        raise UserError(f"{place}: the checksum of its content is wrong; the file is damaged.")
    return payload


def _example_ids(example: memoryview, place: str) -> Iterator[Ids]:
    try:
        features = {
            b"".join(parts(entry, 1)): parts(entry, 2)
            for group in parts(example, 1)
            for entry in parts(group, 1)
        }
        if FEATURE not in features:
            names = ", ".join(sorted(name.decode(errors="replace") for name in features)) or "none"
            raise UserError(f"{place}: there is no feature named 'text'. Its features are: {names}.")
        for kind, values in (field for feature in features[FEATURE] for field in fields(feature)):
            if kind != 3 or isinstance(values, int):
                raise UserError(f"{place}: the feature 'text' is not a list of integers.")
            for _, value in fields(values):  # packed, or from an old writer one at a time
                yield from _decode_varints(memoryview(varint(value)) if isinstance(value, int) else value)
    except WireError as error:
        raise UserError(f"{place}: it is not a tf.train.Example ({error}).") from None


def _decode_varints(data: memoryview) -> Iterator[Ids]:
    remaining = np.frombuffer(data, np.uint8)
    while len(remaining):
        ends = np.flatnonzero(remaining[:PIECE] < 0x80)
        lengths = np.diff(ends, prepend=-1)
        if not len(ends) or (longest := int(lengths.max())) > 10:
            raise WireError("a number is cut off")
        values = remaining[ends].astype(np.int64)  # the last byte holds the highest bits
        for back in range(1, longest):
            values = np.where(lengths > back, values << 7 | remaining[ends - back] & 0x7F, values)
        yield values
        remaining = remaining[ends[-1] + 1 :]


def _encode_varints(ids: Ids) -> bytes:
    groups = np.asarray(ids, np.uint32)[:, None] >> np.arange(0, 35, 7, dtype=np.uint32)
    encoded = (groups & 0x7F | (groups > 0x7F) * np.uint32(0x80)).astype(np.uint8)
    used = groups > 0
    used[:, 0] = True
    return encoded[used].tobytes()


def _field(number: int, content: list[bytes]) -> list[bytes]:
    return [varint(number << 3 | 2) + varint(sum(map(len, content))), *content]


def _checksum(*content: bytes) -> bytes:
    return struct.pack("<I", masked_crc(*content))

"""Reads a TensorFlow checkpoint (a version 2 "tensor bundle") without TensorFlow, one tensor at a time.

`PREFIX.index` is a LevelDB table from names to `BundleEntryProto` messages, which point into
`PREFIX.data-00000-of-0000N`. The field numbers below are those of TensorFlow's tensor_bundle.proto.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cramjam
import torch

from runyard.base.errors import UserError
from runyard.base.tensorflow_wire import WireError, integers, masked_crc, parts, read_varint

_FOOTER_BYTES = 48
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_DTYPES = {
    1: torch.float32,
    2: torch.float64,
    3: torch.int32,
    4: torch.uint8,
    5: torch.int16,
    6: torch.int8,
    9: torch.int64,
    10: torch.bool,
    14: torch.bfloat16,
    19: torch.float16,
}


@dataclass(frozen=True)
class _Entry:
    dtype: torch.dtype | None  # None for strings and other things that are not plain numbers
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    is_partitioned: bool

    @classmethod
    def parse(cls, message: memoryview) -> "_Entry":
        numbers = integers(message)
        shape = tuple(integers(dim).get(1, 0) for shape in parts(message, 2) for dim in parts(shape, 2))
        shard, offset, size, checksum = (numbers.get(field, 0) for field in (3, 4, 5, 6))
        return cls(
            _DTYPES.get(numbers.get(1, 0)), shape, shard, offset, size, checksum, bool(parts(message, 7))
        )


class Bundle:
    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.index = Path(f"{prefix}.index")
        try:
            table = dict(_table(self.index.read_bytes()))
            if b"" not in table:
                raise WireError("it has no header")
            header = integers(table.pop(b""))
            self._entries = {
                key.decode(errors="replace"): _Entry.parse(value)
                for key, value in table.items()
                if not key.startswith(b"\0")  # the pieces of a partitioned variable
            }
        except OSError as error:
            raise UserError(f"cannot read {self.index}: {error.strerror}.") from None
        except (WireError, cramjam.DecompressionError) as error:
            raise UserError(f"{self.index} is damaged or not a TensorFlow checkpoint: {error}.") from None
        if header.get(2):
            raise UserError(f"{self.index} was written on a big-endian machine, which runyard cannot read.")
        self._shards = header.get(1, 0)
        self.shards = [
            self._shard(number) for number in sorted({entry.shard for entry in self._entries.values()})
        ]
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}

    def read(self, name: str) -> torch.Tensor:
        """The tensor, checked against its checksum."""
        entry = self._entries[name]
        if entry.is_partitioned or entry.dtype is None:
            what = "is partitioned" if entry.is_partitioned else "does not hold plain numbers"
            raise UserError(f"{self.index}: the variable {name} {what}, which runyard cannot read.")
        if entry.size != math.prod(entry.shape) * entry.dtype.itemsize:
            raise UserError(f"{self.index} is damaged: the size of {name} does not fit its shape.")
        shard = self._shard(entry.shard)
        try:
            if (size := shard.stat().st_size) < entry.offset + entry.size:
                raise UserError(f"{shard} is cut off: {name} lies beyond its {size:,} bytes.")
            with shard.open("rb") as file:
                file.seek(entry.offset)
                data = file.read(entry.size)
        except OSError as error:
            raise UserError(f"cannot read {shard}: {error.strerror}.") from None
        if masked_crc(data) != entry.checksum:
            raise UserError(f"{shard} is damaged: {name} does not match its checksum.")
        if not data:
            return torch.empty(entry.shape, dtype=entry.dtype)
        return torch.frombuffer(bytearray(data), dtype=entry.dtype).reshape(entry.shape)

    def _shard(self, number: int) -> Path:
        return Path(f"{self.prefix}.data-{number:05}-of-{self._shards:05}")


def _table(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    if len(content) < _FOOTER_BYTES or not content.endswith(_TABLE_MAGIC):
        raise WireError("it does not end like an index")
    footer, position = memoryview(content)[-_FOOTER_BYTES:], 0
    for _ in range(2):  # past the place of the meta-index, which bundles leave empty
        _, position = read_varint(footer, position)
    for _, place in _pairs(_block(content, footer[position:])):
        yield from _pairs(_block(content, place))


def _block(content: bytes, place: memoryview) -> memoryview:
    start, position = read_varint(place, 0)
    end = start + read_varint(place, position)[0]
    if masked_crc(content[start : end + 1]).to_bytes(4, "little") != content[end + 1 : end + 5]:
        raise WireError("a block does not match its checksum")
    if (compression := content[end]) > 1:
        raise WireError("a block is compressed in an unknown way")
    block = content[start:end]
    return memoryview(bytes(cramjam.snappy.decompress_raw(block)) if compression else block)


def _pairs(block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Each key shares a prefix with the one before. The block ends with offsets that only a search needs."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    key, position = b"", 0
    while position < end:
        shared, position = read_varint(block, position)
        own, position = read_varint(block, position)
        size, position = read_varint(block, position)
        key = key[:shared] + block[position : position + own]
        position += own + size
        yield key, block[position - size : position]

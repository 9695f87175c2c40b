"""What is inside a file that is compressed, archived or pickled, to search it. Nothing in it is run.

Kingfisher's own extractor holds a whole archive in memory, which a checkpoint is too large for.
"""

import contextlib
import errno
import importlib
import io
import itertools
import pickletools
import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from runyard.base.text import blocks_of

MOST_LAYERS = 8
FREE_BYTES, MOST_RATIO = 1 << 30, 100  # a file may unpack to the first, plus the second times its size
_PICKLE_BYTES = 4 << 20
_HEAD = 512
_MODULES = {
    b"\x1f\x8b\x08": "gzip",
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class Unsearchable(Exception):
    """Its text goes on from a file's name."""


class Part(NamedTuple):
    name: str  # inside the innermost archive; empty if there is none
    blocks: Iterable[bytes]  # to be read before the next part is taken
    is_verbatim: bool  # whether its bytes stand in the file as they are


def parts_of(path: Path, check_time: Callable[[], None]) -> Iterator[Part]:
    """A plain file is its only part. Of a damaged archive, what can be read."""
    with path.open("rb") as file:
        unpacker = _Unpacker(FREE_BYTES + MOST_RATIO * path.stat().st_size, check_time)
        yield from unpacker.parts(file, "", layers=0, is_verbatim=True)


class _Unpacker:
    def __init__(self, budget: int, check_time: Callable[[], None]) -> None:
        self._left, self._check_time = budget, check_time

    def parts(self, stream: io.BufferedReader, name: str, layers: int, is_verbatim: bool) -> Iterator[Part]:
        self._spend(_HEAD)
        if layers > MOST_LAYERS:
            raise Unsearchable(f"has over {MOST_LAYERS} layers of archives")
        head = stream.peek(_HEAD)[:_HEAD]
        if head.startswith(b"\x93NUMPY"):
            stream.read(6)
            stream.read(int.from_bytes(stream.read(2 if stream.read(2)[:1] == b"\x01" else 4), "little"))
            if b"'<U" in head:
                yield Part(name, map(_from_utf32, blocks_of(stream)), False)
                return
            head = stream.peek(_HEAD)[:2] if b"'|O'" in head else b""
        start = b""
        if head.startswith(_PICKLES):
            start = stream.read(_PICKLE_BYTES)
            yield Part(name, [_strings_of(start)], is_verbatim)
        is_container = False
        with _despite_damage():
            for inner, member, is_stored in _members(stream, head, name):
                is_container = True
                reader: Any = io.BufferedReader(_Metered(member, self._spend))
                yield from self.parts(reader, inner, layers + 1, is_verbatim and is_stored)
        if not is_container:
            yield Part(name, filter(None, itertools.chain([start], blocks_of(stream))), is_verbatim)

    def _spend(self, size: int) -> None:
        self._check_time()
        self._left -= size
        if self._left < 0:
            raise Unsearchable(f"unpacks to over {MOST_RATIO} times its size")


def _members(stream: io.BufferedReader, head: bytes, name: str) -> Iterator[tuple[str, Any, bool]]:
    """Each with its name, and whether it is stored without compression."""
    if head[257:262] == b"ustar":
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            yield from ((entry.name, tar.extractfile(entry), True) for entry in tar if entry.isfile())
    elif head.startswith(b"PK\x03\x04"):
        with _seekable(stream) as file, zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                with _despite_damage(), archive.open(entry) as member:
                    yield entry.filename, member, entry.compress_type == zipfile.ZIP_STORED
    elif module := next((module for magic, module in _MODULES.items() if head.startswith(magic)), None):
        with importlib.import_module(module).open(stream) as content:
            yield name, content, False


@contextlib.contextmanager
def _seekable(stream: io.BufferedReader) -> Iterator[IO[bytes]]:
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield copy


@contextlib.contextmanager
def _despite_damage() -> Iterator[None]:
    """Each format has its own errors for a file that a kill has cut short."""
    try:
        yield
    except (Unsearchable, TimeoutError):
        raise
    except (ImportError, MemoryError, OSError) as error:
        if not isinstance(error, OSError) or error.errno not in (None, errno.EINVAL):
            raise Unsearchable(f"could not be unpacked ({error})") from None
    except Exception:
        pass


class _Metered(io.RawIOBase):
    def __init__(self, source: io.BufferedIOBase, spend: Callable[[int], None]) -> None:
        self._source, self._spend = source, spend

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        with _despite_damage():  # in pieces, to keep what comes before the damage
            while size < len(buffer) and (piece := self._source.read1(len(buffer) - size)):
                buffer[size : size + len(piece)] = piece
                size += len(piece)
        self._spend(size)
        return size


def _from_utf32(block: bytes) -> bytes:
    return block.decode("utf-32-le", "replace").replace("\0", "\n").encode()


def _strings_of(pickled: bytes) -> bytes:
    """One a line. Arrays of numbers are pickled as strings too, but not as ASCII."""
    found = []
    with contextlib.suppress(ValueError):  # it is cut short, or no pickle after all
        for _, value, _ in pickletools.genops(pickled):
            if isinstance(value, str) and value.isascii() and "\0" not in value:
                found.append(value)
    return "\n".join(found).encode()

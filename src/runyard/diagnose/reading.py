"""Finds the lines that matter in a log of any size, in bounded memory.

A log may be gzipped, coloured, in UTF-16 with a byte-order mark, or prefixed by its launcher.
"""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.text import blocks_of, decode_log
from runyard.spec.secrets import Secrets

BLOCK = 1 << 21
_AHEAD = 1 << 16  # how far past a line its traceback or report may reach
_REACH = 2000  # how much of an endless line is read, either side of a word
_SHOWN = 300
_TAIL_LINES = 60
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NOT_TEXT = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
# mpirun tags each piece of a line as it arrives, which can be in the middle of an exception's name.
_IN_PIECES = re.compile(r"^(\[[\d,]+\]<std(?:out|err)>:)(?=.*\1)(.*)", re.MULTILINE)
_BARS_COUNT = re.compile(r"(?<![^\s|])([\d.]{1,15}[kMG]?)(?:/[\d.]{1,15}[kMG]?|[a-z]{1,9}) \[\d\d:")
_BREAK = re.compile(r"[\r\n]")


@dataclass(frozen=True, slots=True)
class Line:
    file: str
    number: int
    text: str
    has_advanced: bool = False  # it is a progress bar, and was redrawn with another count

    @property
    def shows_progress(self) -> bool:
        """A bar is drawn once more as its process dies. One that moves or ends shows that work went on."""
        return self.has_advanced or "100%|" in self.text

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {quoted(self.text)}"


@dataclass(frozen=True, slots=True)
class Place:
    """A line, with the text around it. Keep the line: this holds a whole block."""

    line: Line
    block: str
    start: int
    end: int

    def previous(self, lines: int = 1) -> str:
        return "\n".join(self.block[max(0, self.start - _REACH) : self.start].splitlines()[-lines:])

    def preceding(self, lines: int) -> list[Line]:
        texts = self.block[max(0, self.start - _REACH) : self.start].split("\n")[:-1][-lines:]
        return [
            Line(self.line.file, self.line.number + at, text) for at, text in enumerate(texts, -len(texts))
        ]

    def following(self, lines: int) -> list[Line]:
        texts = self.block[self.end : self.end + _AHEAD].split("\n", lines + 1)[1 : lines + 1]
        return [Line(self.line.file, self.line.number + at, text) for at, text in enumerate(texts, 1)]


class LogReader:
    def __init__(self, path: Path, name: str, *, may_be_binary: bool = False) -> None:
        """`-` is standard input. A job's own log may be binary, since a job can print anything."""
        self._path = path
        self._may_be_binary = may_be_binary
        self.name = name
        self.tail: list[Line] = []  # once `search` has ended

    def search(self, words: Collection[str]) -> Iterator[Place]:
        """Each line that holds one of the words, in order. Plain searches are far quicker than a pattern."""
        block, done, number = "", 0, 1  # `number` is the line at `done`, up to which the block is searched
        for piece in self._pieces():
            block += piece
            limit = _line_start(block, max(done, len(block) - _AHEAD)) if piece else len(block)
            for start, end in _lines_with(words, block, done, limit):
                number += block.count("\n", done, start)
                done = max(done, start)
                yield Place(Line(self.name, number, block[start:end]), block, start, end)
            limit = max(done, limit)
            number += block.count("\n", done, limit)
            block, done = block[max(0, limit - _AHEAD) :], min(limit, _AHEAD)
        last = block.split("\n")
        lines = [_as_shown(self.name, at, text) for at, text in enumerate(last, number - len(last) + 1)]
        self.tail = [line for line in lines if line.text.strip()][-_TAIL_LINES:]

    def last_lines(self) -> list[Line]:
        for _ in self.search(()):
            pass
        return self.tail

    def _pieces(self) -> Iterator[str]:
        """The text without colours, and then an empty piece."""
        try:
            with _opened(self._path, unpack=not self._may_be_binary) as file:
                pieces = decode_log(blocks_of(file, BLOCK))
                piece = next(pieces, "")
                if not self._may_be_binary and len(_NOT_TEXT.findall(piece[:4096])) > len(piece[:4096]) / 40:
                    raise UserError(f"{self._path} is not a text log.")
                line_end = "\r\n" if "\n" in piece else "\r"  # otherwise a lone \r redraws a progress bar
                while piece:
                    piece = piece.replace(line_end, "\n").replace("\0", "")  # NFS leaves holes after a crash
                    if "]<std" in piece:
                        piece = _IN_PIECES.sub(lambda line: line[1] + line[2].replace(line[1], ""), piece)
                    yield (_COLOUR.sub("", piece) if "\x1b" in piece else piece) or " "
                    piece = next(pieces, "")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{self._path} cannot be unpacked: {error}.") from None
        except OSError as error:
            raise UserError(f"{self._path} cannot be read: {error.strerror}.") from None
        yield ""


def _as_shown(file: str, number: int, text: str) -> Line:
    has_advanced = "\r" in text and len(set(_BARS_COUNT.findall(text))) > 1
    return Line(file, number, text.rstrip("\r").rpartition("\r")[2], has_advanced)


def quoted(text: str) -> str:
    """Fit to show: short, and without what looks like a secret, since a foreign log was never scrubbed."""
    text = Secrets().conceal(text.strip()[: 2 * _REACH])
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


@contextlib.contextmanager
def _opened(path: Path, *, unpack: bool) -> Iterator[io.BufferedIOBase]:
    with open(sys.stdin.fileno(), "rb", closefd=False) if str(path) == "-" else path.open("rb") as raw:
        yield gzip.GzipFile(fileobj=raw) if unpack and raw.peek(2).startswith(b"\x1f\x8b") else raw


def _lines_with(words: Collection[str], block: str, start: int, limit: int) -> list[tuple[int, int]]:
    spans: dict[int, int] = {}
    for word in _present(words, block):
        at = block.find(word, start, limit + len(word) - 1)
        while at >= 0:
            line_end = _BREAK.search(block, at, at + _REACH)
            end = line_end.start() if line_end else min(len(block), at + _REACH)
            line_start = _line_start(block, at)
            spans[line_start if at - line_start < _REACH else at - _SHOWN // 2] = end
            at = block.find(word, end, limit + len(word) - 1)
    return sorted(spans.items())


def _present(words: Collection[str], block: str) -> list[str]:
    """Without its digits, a long log is a few lines over and over, which are quick to search."""

    def bare(text: str) -> bytes:
        return text.encode().translate(None, b"0123456789")

    distinct = b"\n".join(set(bare(block).splitlines())) if words else b""
    return [word for word in words if bare(word) in distinct]


def _line_start(block: str, at: int) -> int:
    earliest = max(0, at - _REACH)
    return max(earliest, block.rfind("\n", earliest, at) + 1, block.rfind("\r", earliest, at) + 1)

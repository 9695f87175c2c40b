"""Finds lines in a log of any size, by number or by their text, in bounded memory."""

import bisect
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from runyard.ui.screen import without_escapes

_BLOCK = 1 << 20
_REACH = 4096  # bytes kept on each side of a match: more than a search's words, or a secret


class LineIndex:
    """Counts the line ends in each block once, however the log grows. Lines are numbered from 1."""

    def __init__(self) -> None:
        self._ends_before = [0]  # by block
        self._inode = 0
        self.size = 0

    def advance(self, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        if status.st_ino != self._inode or status.st_size < self.size:
            self._ends_before = [0]
        self._inode, self.size = status.st_ino, status.st_size
        file.seek((len(self._ends_before) - 1) * _BLOCK)
        while len(self._ends_before) * _BLOCK <= self.size:
            self._ends_before.append(self._ends_before[-1] + file.read(_BLOCK).count(b"\n"))

    def line_at(self, file: BinaryIO, offset: int) -> int:
        block, within = divmod(offset, _BLOCK)
        file.seek(block * _BLOCK)
        return 1 + self._ends_before[block] + file.read(within).count(b"\n")

    def start_of(self, file: BinaryIO, line: int) -> int:
        """The log's size, for a line that is not there."""
        if line <= 1:
            return 0
        block = bisect.bisect_left(self._ends_before, line - 1) - 1
        file.seek(block * _BLOCK)
        content = file.read(min(_BLOCK, self.size - block * _BLOCK))
        ends = line - 1 - self._ends_before[block]
        parts = content.split(b"\n", ends)
        return block * _BLOCK + len(content) - len(parts[-1]) if len(parts) > ends else self.size


def matching_lines(file: BinaryIO, words: str, line: int = 1) -> Iterator[tuple[int, str]]:
    """Each line that holds the words in either case, with the text around them. `file` stands at `line`."""
    pattern = re.compile(b"".join(map(_either_case, words)))
    carried, found = b"", 0
    while fresh := file.read(_BLOCK) + file.readline(_REACH):
        block = without_escapes(carried + fresh)
        lowered, counted, start = block.lower(), 0, 0
        while match := pattern.search(lowered, start):
            line += block.count(b"\n", counted, match.start())
            counted = match.start()
            if line != found:
                yield line, _around(block, match.start(), match.end())
            found = line
            start = block.find(b"\n", match.end()) + 1 or len(block)
        line += block.count(b"\n", counted)
        carried = block[-_REACH:].rpartition(b"\n")[2]  # an endless line may be cut inside the words


def _either_case(letter: str) -> bytes:
    """For bytes whose ASCII letters have been lowered."""
    cases = sorted({re.escape(case.encode().lower()) for case in (letter, letter.lower(), letter.upper())})
    return cases[0] if len(cases) == 1 else b"(?:%s)" % b"|".join(cases)


def _around(block: bytes, start: int, end: int) -> str:
    before = block[max(0, start - _REACH) : start].rpartition(b"\n")[2].rpartition(b"\r")[2]
    after = block[end : end + _REACH].partition(b"\n")[0].partition(b"\r")[0]
    return (before + block[start:end] + after).decode(errors="replace")

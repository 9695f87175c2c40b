"""Cuts a job's output into rank 0's lines, in bounded memory."""

import re
import time
from collections.abc import Iterable, Iterator

LONGEST_LINE = 1 << 16

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LINE_END = re.compile(r"[\r\n\x08]+")
# Another rank's whole line may land in the middle of one that rank 0 is writing.
_TAGGED = re.compile(rb"\[(?:rank|default)0*[1-9]\d*\]:[^\r\n]*[\r\n]")
# `mpirun --tag-output` and horovodrun tag each piece of a line, and rank 0's too.
_OTHERS_PIECE = re.compile(
    rb"\[(?:\d+,)?[1-9]\d*\]<std(?:out|err)>:[^\r\n]*?(?:[\r\n]|(?=\[[\d,]+\]<std(?:out|err)>:))"
)
_OWN_PIECE = re.compile(rb"\[(?:\d+,)?0\]<std(?:out|err)>:")
_RANK = re.compile(
    r"(?:^|[\[(|]|\s)(?:(?:global_|local_)?rank|RANK|Rank)[ =:_-]{0,2}(\d+)(?:/\d+)?(?=[\])|:,\s])"
    r"|^\[(?:default|GPU ?|\d+,)(\d+)\]"
)
_BARE_RANK = re.compile(r"[\s|]?([Rr]ank[ =:]{1,2})\d+")
_OTHER_RANKS = ("mean", "median", "avg", "average", "lora", "adapter")  # of retrieval, or of a matrix
_WAIT_SECONDS, _MOST_WAITING = 10, 1000
_PUNCTUATION = str.maketrans("：，（）；", ":,();")

_Tags = list[tuple[re.Match[str], str]]


class Lines:
    def __init__(self) -> None:
        self._partial = b""

    def feed(self, chunk: bytes) -> list[str]:
        data = self._partial + chunk
        if b"]<std" in data:
            data = _OWN_PIECE.sub(b"", _OTHERS_PIECE.sub(b"", data))
        if b"]:" in data:
            data = _TAGGED.sub(b"", data)
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._partial = data[end:][: LONGEST_LINE + 1]
        text = data[:end].decode(errors="replace")
        if "\x1b" in text:
            text = _COLOUR.sub("", text)
        return [line for line in _LINE_END.split(text) if 0 < len(line) <= LONGEST_LINE]


class Ranks:
    """A bare `rank=16` names a process only if `rank=0` is printed too. Otherwise it is a matrix's.

    Rank 0 may print later than the others, so from the first such line the output waits for it a little.
    """

    def __init__(self) -> None:
        self._of_processes: set[str] = set()  # spellings, such as `rank=`
        self._has_waited = False
        self._waiting: list[str] = []
        self._deadline = 0.0

    def of_rank_zero(self, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Rank 0's lines, each as it was printed and without its rank."""
        for printed in lines:
            line = printed if printed.isascii() else printed.translate(_PUNCTUATION).lstrip("\ufeff")
            tags = _tags_in(line)
            if tags and self._is_in_doubt(tags) and not (self._has_waited or self._waiting):
                self._waiting, self._deadline = [printed], time.monotonic() + _WAIT_SECONDS
            elif self._waiting:
                self._waiting.append(printed)
                is_late = len(self._waiting) > _MOST_WAITING or time.monotonic() > self._deadline
                if is_late or self._of_processes:
                    yield from self.finish()
            elif (line := self._untagged(line, tags)) and not line.isspace():
                yield printed, line

    def finish(self) -> Iterator[tuple[str, str]]:
        """The lines that were waiting."""
        lines, self._waiting, self._has_waited = self._waiting, [], True
        return self.of_rank_zero(lines)

    def _is_in_doubt(self, tags: _Tags) -> bool:
        self._of_processes.update(spelling for tag, spelling in tags if spelling and not tag[1].strip("0"))
        return all(spelling and spelling not in self._of_processes for _, spelling in tags)

    def _untagged(self, line: str, tags: _Tags) -> str:
        for tag, spelling in tags:
            if not spelling or spelling in self._of_processes:
                is_own = not (tag[1] or tag[2]).strip("0")
                return f"{line[: tag.start()]} | {line[tag.end() + 1 :]}" * is_own
        return line


def _tags_in(line: str) -> _Tags:
    """Each with its spelling if it is bare, and so may be no process's."""
    if not ("ank" in line or "ANK" in line or line[:1] == "["):
        return []
    found = []
    for tag in _RANK.finditer(line[:120]):
        if not line[: tag.start()].lower().endswith(_OTHER_RANKS):
            bare = _BARE_RANK.fullmatch(tag[0])
            found.append((tag, "" if bare is None or (tag.start() == 0 and "=" not in bare[1]) else bare[1]))
    return found

"""Cuts a job's output into rank 0's lines, in bounded memory."""

import re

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
_PUNCTUATION = str.maketrans("：，（）；", ":,();")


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
    """`rank=16` is a process's only where other numbers come in its place. Alone, it is a matrix's."""

    def __init__(self) -> None:
        self._of_processes: set[str] = set()  # spellings, such as `rank=`

    def of_rank_zero(self, line: str) -> str:
        """The line without its rank, or nothing if it is another rank's."""
        if not line.isascii():
            line = line.translate(_PUNCTUATION).lstrip("\ufeff")
        if not ("ank" in line or "ANK" in line or line[:1] == "["):
            return line
        tag = next((tag for tag in _RANK.finditer(line[:120]) if self._is_of_process(tag)), None)
        if tag is None:
            return line
        return "" if (tag[1] or tag[2]).strip("0") else f"{line[: tag.start()]} | {line[tag.end() + 1 :]}"

    def _is_of_process(self, tag: re.Match[str]) -> bool:
        if tag.string[: tag.start()].lower().endswith(_OTHER_RANKS):
            return False
        bare = _BARE_RANK.fullmatch(tag[0])
        if bare is None or (tag.start() == 0 and "=" not in bare[1]):
            return True
        if int(tag[1]) == 0 or int(tag[1]) % 4:  # no usual rank of a matrix
            self._of_processes.add(bare[1])
        return bare[1] in self._of_processes

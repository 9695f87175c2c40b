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


def of_rank_zero(line: str) -> str:
    """The line without its rank, or nothing if it is another rank's."""
    if not line.isascii():
        line = line.translate(_PUNCTUATION).lstrip("\ufeff")
    if not ("ank" in line or "ANK" in line or line[0] == "[") or (tag := _RANK.search(line[:120])) is None:
        return line
    if line[: tag.start()].lower().endswith(("mean", "median", "avg", "average")):  # a metric of retrieval
        return line
    return "" if (tag[1] or tag[2]).strip("0") else f"{line[: tag.start()]} | {line[tag.end() + 1 :]}"

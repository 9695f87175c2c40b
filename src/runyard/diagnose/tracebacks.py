"""Reads a Python traceback out of a log in which launchers prefix the lines and ranks interleave them."""

import re
from dataclasses import dataclass, replace

from runyard.diagnose.reading import Line, Place

HEADER = "Traceback (most recent call last):"
SYNTAX_ERRORS = ("SyntaxError: ", "IndentationError: ", "TabError: ")  # in a script, these get no header

# PyTorch's `[rank3]:`, mpirun's `[1,3]<stderr>:`, horovodrun's `[3]<stderr>:`, `[Rank 3]`, and srun's `3: `
_RANK = re.compile(r"\[[Rr]ank ?(\d+)\]|\[(?:\d+,)?(\d+)\]<std(?:out|err)>|^ *(\d+): ")
_RAISED = re.compile(r"[A-Za-z_][\w.<>]*(?:: .*|:?$)")
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')
_SURVIVED = ("Exception ignored", "--- Logging error ---")
_CHAINED = re.compile(
    "During handling of the above exception|was the direct cause of the following exception"
)
_LONGEST = 600  # lines
_AROUND = 40  # lines kept after an error, for the rest of its message


@dataclass(frozen=True)
class Traceback:
    rank: int | None
    error: str  # such as `KeyError: 'lr'`
    place: str  # the innermost frame that is not a library's
    lines: list[Line]  # that frame, its source, and the error
    before: list[Line]  # the header
    after: list[Line]  # the error, from the same rank
    indent: int = 0  # the length of a launcher's prefix
    is_chained: bool = False  # Python says that the one before led to it


def rank_of(text: str) -> int | None:
    match = _RANK.search(text)
    return int(match[match.lastindex or 0][:9]) if match else None


def read_traceback(header: Place) -> Traceback | None:
    """None if it is cut off, or is one that Python prints and carries on from."""
    if any(words in header.previous() for words in _SURVIVED):
        return None
    prefix = header.line.text.partition(HEADER)[0]
    rank = rank_of(prefix)
    lines = header.following(_LONGEST)
    # A rank's line can begin in the middle of another rank's.
    if tags := [tag[0] for tag in _RANK.finditer(prefix) if tag[0].startswith("[")]:
        prefix, rank = prefix[prefix.rindex(tags[-1]) :], rank_of(tags[-1])
        lines = [replace(line, text=line.text[max(0, line.text.find(tags[-1])) :]) for line in lines]
    lines = [line for line in lines if rank_of(line.text[: len(prefix)]) == rank]
    # What stands before the header is a launcher's prefix only if the frames have one too.
    indent = len(prefix) if lines and _FRAME.match(lines[0].text[len(prefix) :]) else 0
    frames: list[tuple[str, list[Line]]] = []
    for at, line in enumerate(lines):
        text = line.text[indent:].rstrip()
        if frame := _FRAME.match(text):
            source = [after for after in lines[at + 1 : at + 2] if after.text[indent:].startswith("    ")]
            frames.append((f"{frame[1]}:{frame[2]}", [line, *source]))
        elif frames and _RAISED.match(text) and not text[0].isspace() and _is_class(text):
            own = [frame for frame in frames if not re.search(r"-packages/|/lib/python3|^<frozen", frame[0])]
            place, shown = (own or frames)[-1]
            nearby = header.previous(3 if rank is None else _AROUND)  # other ranks print in between
            is_chained = bool(_CHAINED.search(nearby)) or prefix.endswith("Original ")
            after = lines[at + 1 : at + 1 + _AROUND]
            return Traceback(
                rank, text, place, [*shown, line], header.preceding(3), after, indent, is_chained
            )
    return None


def read_syntax_error(error: Place) -> Traceback | None:
    text = error.line.text
    indent = min(text.index(name) for name in SYNTAX_ERRORS if name in text)
    before = error.preceding(3)
    for at, line in enumerate(before):
        if frame := _FRAME.match(line.text[indent:]):
            lines = [*before[at : at + 2], error.line]
            return Traceback(
                rank_of(text[:indent]), text[indent:], f"{frame[1]}:{frame[2]}", lines, [], [], indent
            )
    return None


def _is_class(text: str) -> bool:
    """Tells `ValueError: x` and `socket.timeout` from another process's `step: 5` or `INFO: x`."""
    name = text.partition(":")[0]
    return "." in name or not (name.islower() or name.isupper())

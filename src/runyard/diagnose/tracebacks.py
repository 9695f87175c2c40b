"""Reads a Python traceback out of a log in which launchers prefix the lines and ranks interleave them."""

import re
from dataclasses import dataclass

from runyard.diagnose.reading import Line, Place

HEADER = "Traceback (most recent call last):"

# PyTorch's `[rank3]:`, mpirun's `[1,3]<stderr>:`, horovodrun's `[3]<stderr>:`, `[Rank 3]`, and srun's `3: `
_RANK = re.compile(r"\[[Rr]ank ?(\d+)\]|\[(?:\d+,)?(\d+)\]<std(?:out|err)>|^ *(\d+): ")
_RAISED = re.compile(r"[A-Za-z_][\w.<>]*(?:: .*|:?$)")
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')
_SURVIVED = ("Exception ignored", "--- Logging error ---")
_LONGEST = 600  # lines


@dataclass(frozen=True)
class Traceback:
    rank: int | None
    error: str  # such as `KeyError: 'lr'`
    place: str  # the innermost frame that is not a library's
    lines: list[Line]  # that frame, its source, and the error


def rank_of(text: str) -> int | None:
    match = _RANK.search(text)
    return int(match[match.lastindex or 0][:9]) if match else None


def read_traceback(header: Place) -> Traceback | None:
    """None if it is cut off, or is one that Python prints and carries on from."""
    if any(words in header.previous() for words in _SURVIVED):
        return None
    prefix = header.line.text.partition(HEADER)[0]
    rank = rank_of(prefix)
    lines = [line for line in header.following(_LONGEST) if rank_of(line.text[: len(prefix)]) == rank]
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
            return Traceback(rank, text, place, [*shown, line])
    return None


def _is_class(text: str) -> bool:
    """Tells `ValueError: x` and `socket.timeout` from another process's `step: 5` or `INFO: x`."""
    name = text.partition(":")[0]
    return "." in name or not (name.islower() or name.isupper())

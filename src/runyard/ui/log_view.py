"""Pieces of a run's logs, as a terminal would have left them."""

import os
import re
from pathlib import Path
from typing import Any

from runyard.base.files import file_stamp
from runyard.store.run import Run
from runyard.store.tickets import slot_of

_PIECE = 1 << 17
_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))|[\x00-\x08\x0b\x0c\x0e-\x1f]"
)


def log_files(run: Run) -> dict[str, Path]:
    """By a name for people, the newest attempt's first."""
    found = {}
    for attempt in reversed([attempt for attempt in run.attempts() if attempt.number]):
        ranks = {rank: path for rank, path in attempt.rank_logs().items() if path.is_file()}
        for rank, path in ranks.items():
            found[f"attempt {attempt.number}" + (f", rank {rank}" if rank else "")] = path
        for path in sorted(attempt.path.glob("[!.]*.txt")):  # hidden files are not checked for links
            if path not in ranks.values() and not path.name.startswith("failure") and file_stamp(path)[0]:
                found[f"attempt {attempt.number}, {path.stem}"] = path
        if (slot := slot_of(attempt)) and file_stamp(slot.output_path)[0]:
            found[f"attempt {attempt.number}, Slurm"] = slot.output_path
    return found


def log_piece(path: Path, *, after: int | None = None, before: int | None = None) -> dict[str, Any]:
    """The lines after or before an offset. With neither, or with too much to catch up on, the last lines.

    `text` holds the bytes from `start` to `end`. `unfinished` is a last line that may yet be redrawn.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        stop = size if before is None else min(before, size)
        follows = after is not None and 0 <= stop - after <= _PIECE
        start = after if after is not None and follows else max(0, stop - _PIECE)
        file.seek(start)
        content = file.read(stop - start)
    if start and not follows:  # the first line is cut off
        skipped = content.find(b"\n", 0, -1) + 1
        start, content = start + skipped, content[skipped:]
    whole = len(content) if before is not None else content.rfind(b"\n") + 1
    redrawn = content[whole:].rstrip(b"\r").rfind(b"\r") + 1
    return {
        "start": start,
        "end": start + whole + redrawn,
        "text": _as_displayed(content[:whole]),
        "unfinished": _as_displayed(content[whole + redrawn :]),
    }


def _as_displayed(content: bytes) -> str:
    """Without colours, and with only the last state of each progress bar."""
    lines = _ESCAPES.sub("", content.decode(errors="replace")).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)

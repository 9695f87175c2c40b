"""Marks the lines of each rank but 0 with `[rankN]: `, where a job starts ranks that share its output.

Like the hook that imports it, this runs in any version of Python and any environment.
"""

from __future__ import annotations

import os
import sys

from runyard_imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_VARIABLE = "RUNYARD_TAG_RANKS"
_LONGEST_WAITING = 1 << 16


def install() -> None:
    ranks = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK")]
    rank = next((rank for rank in ranks if rank.isdecimal()), "0")
    if int(rank):
        _tag_output(int(rank))
    else:  # the ranks of torch.multiprocessing.spawn learn their number later
        after_import("torch.distributed.distributed_c10d", _tag_on_joining)


def _tag_on_joining(module: Any) -> None:
    update = getattr(module, "_update_default_pg", None)

    def updated(group: Any) -> None:
        update(group)  # type: ignore[misc]
        if hasattr(group, "rank") and group.rank() > 0:
            _tag_output(group.rank())

    if update is not None:
        module._update_default_pg = updated


def _tag_output(rank: int) -> None:
    # Its own children are left alone, since it may read what they print.
    if os.environ.pop(_VARIABLE, None) and _goes_to_the_log():
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream is not None:
                _tag(stream, f"[rank{rank}]: ")


def _goes_to_the_log() -> bool:
    try:
        output = os.fstat(1)
        return os.path.samestat(output, os.fstat(2)) or os.path.samestat(
            output, os.stat(f"/proc/{os.getppid()}/fd/1")
        )
    except OSError:
        return False


def _tag(stream: Any, tag: str) -> None:
    """Each line goes out whole, in one write, so that it cannot be taken for a part of rank 0's."""
    write, flush, waiting = stream.write, stream.flush, [""]

    def send(line: str, end: str) -> None:
        if line or end == "\n":
            write((line if line.startswith(tag[:-1]) else tag + line) + end)
            flush()

    def tagged_write(text: str) -> int:
        *lines, waiting[0] = (waiting[0] + text).split("\n")
        for line in lines:
            send(line.rpartition("\r")[2] or line.rstrip("\r"), "\n")
        if len(waiting[0]) > _LONGEST_WAITING:
            tagged_flush()
        return len(text)

    def tagged_flush() -> None:
        line, waiting[0] = waiting[0], ""
        if line:
            send(line.rpartition("\r")[2], "\r" if "\r" in line else "\n")
        flush()

    stream.write, stream.flush = tagged_write, tagged_flush

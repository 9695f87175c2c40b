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
_MPI_RANK = "OMPI_COMM_WORLD_RANK"
_MPIRUN_TAGS = "OMPI_MCA_orte_tag_output"
_LONGEST_WAITING = 1 << 16


def install() -> None:
    names = ("RANK", _MPI_RANK, "LOCAL_RANK")["WORLD_SIZE" not in os.environ :]  # RANK alone may be LoRA's
    ranks = [os.environ.get(name, "") for name in names]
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
    if _MPI_RANK in os.environ:
        is_wanted = _mpirun_shows_it()
    else:  # its own children are left alone, since it may read what they print
        is_wanted = bool(os.environ.pop(_VARIABLE, None)) and _goes_to_the_log()
    tag = "" if os.environ.get(_MPIRUN_TAGS) == "1" else f"[rank{rank}]: "
    for stream in (sys.__stdout__, sys.__stderr__):
        if is_wanted and stream is not None:
            _tag(stream, tag)


def _mpirun_shows_it() -> bool:
    """Whether the output goes straight to Open MPI, and is not saved from there as a file of the job's."""
    process = f"/proc/{os.getppid()}"
    try:
        while f"{_MPI_RANK}=".encode() in _read(f"{process}/environ"):
            if not os.path.samestat(os.fstat(1), os.stat(f"{process}/fd/1")):
                return False
            parent = _read(f"{process}/stat").rpartition(b")")[2].split()[1]
            process = f"/proc/{int(parent)}"
    except OSError:
        return os.isatty(1)  # which is what Open MPI gives a rank
    return not os.path.isfile(f"{process}/fd/1")


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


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

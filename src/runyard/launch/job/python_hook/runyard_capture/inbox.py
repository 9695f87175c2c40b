"""Hands the supervisor what may hold a secret, through its private folder. `supervisor/inbox.py` reads it."""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.environ["RUNYARD_WATCH"]
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_group_rank = 0  # kept, since a script may report after it has closed its process group


def rank() -> int:
    global _group_rank
    distributed: Any = sys.modules.get("torch.distributed")
    if not _group_rank and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        _group_rank = distributed.get_rank()
    names = _RANK_VARIABLES["WORLD_SIZE" not in os.environ :]  # RANK alone may be LoRA's
    overall = next(filter(None, map(os.environ.get, names)), "")
    for text in (overall, os.environ.get("LOCAL_RANK", "")):  # Lightning sets only the second
        if text.isdigit() and text != "0":
            return int(text)
    return _group_rank


def send(message: dict[str, Any], content: bytes = b"") -> None:
    """The message is a Python literal, which takes no import to write."""
    name = f"{time.time():.6f}-{os.getpid()}-{id(message)}"
    draft = os.path.join(FOLDER, f"draft-{name}")
    with open(draft, "wb") as file:
        file.write(ascii(message).encode() + b"\n" + content)
    os.rename(draft, os.path.join(FOLDER, f"report-{name}"))

"""How much memory training takes, and how much there is. Loads without torch or numpy."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

REMEDY = (
    "Lower train.micro_batch_size (or set it to auto), set train.activation_checkpointing=true or "
    "optim.name=adafactor, or make the model or its model.context smaller."
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc")


@dataclass(frozen=True)
class Estimate:
    parameters: int | None  # None while the data has yet to decide the vocabulary
    memory: int  # bytes at the peak
    micro_batch_size: int  # that the figure is for


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's allocators raise plain RuntimeErrors."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


def moments(optimizer: str, beta1: float | None, momentum: float | None) -> int:
    """How many float32 copies of the weights an optimizer keeps, at most."""
    return {"sgd": int(bool(momentum)), "adafactor": int(bool(beta1))}.get(optimizer, 2)


def local_ranks() -> int:
    """How many of the run's processes share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def total_memory() -> int:
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _control_groups())])


def free_memory(reserved: int | None) -> int:
    """What this process may still take, of the machine's memory and of what its job `reserved`."""
    import psutil

    rooms = [psutil.virtual_memory().available, *(limit - used for limit, used in _control_groups())]
    if reserved is not None:
        rooms.append(reserved - local_ranks() * psutil.Process().memory_info().rss)
    return min(rooms) // local_ranks()


def _control_groups() -> Iterator[tuple[int, int]]:
    """The limit of each Linux cgroup (version 2) above this process, and its use without the page cache."""
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().partition("0::")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit
                folder = Path(f"/sys/fs/cgroup/{group}")
                uses = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / "memory.max").read_text()), int(uses["anon"])

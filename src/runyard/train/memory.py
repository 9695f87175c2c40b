"""How much memory training takes, and how much there is. Loads without torch or numpy."""

import contextlib
import os
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

REMEDY = (
    "Lower train.micro_batch_size (or set it to auto), set train.activation_checkpointing=true or "
    "optim.name=adafactor, or make the model or its model.context smaller."
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc")
_CONTROL_GROUPS = {  # of versions 2 and 1: the folder, the limit's file and the use's name
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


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
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)  # `ulimit -v`, which is for each process
    if addresses != resource.RLIM_INFINITY:
        rooms.append(local_ranks() * (addresses - psutil.Process().memory_info().vms))
    return min(rooms) // local_ranks()


def below_peak() -> int:
    """How much less this process holds than it has before, and so may take again in the next step."""
    import psutil

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(0, peak - psutil.Process().memory_info().rss)


def _control_groups() -> Iterator[tuple[int, int]]:
    """The limit of each Linux cgroup above this process, and its use without the page cache."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controllers not in _CONTROL_GROUPS:
                continue
            root, limit, use = _CONTROL_GROUPS[controllers]
            for group in (Path(own), *Path(own).parents):
                with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit
                    folder = Path(f"{root}/{group}")
                    uses = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()), int(uses[use])

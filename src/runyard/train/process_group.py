"""Joins the ranks that the supervisors started."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from runyard.store.pulse import pulse

# The watchdog judges hangs. PyTorch's own limits would end a long save, and blame a rank that only waits.
GROUP_TIMEOUT = timedelta(days=1)


def join_group(device: str) -> None:
    """Make the default process group, unless this is the only rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    pulse("start")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo", timeout=GROUP_TIMEOUT)
    pulse("start")

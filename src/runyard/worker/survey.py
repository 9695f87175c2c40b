"""`python -m runyard.worker.survey`: the job behind `runyard doctor`. Each node writes what it found."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from runyard.base.errors import RunyardError
from runyard.base.places import cache_dir
from runyard.base.version import VERSION
from runyard.launch.host.interfaces import interfaces
from runyard.launch.host.machine import describe_hardware, this_machine
from runyard.launch.host.survey import Survey, space_at, warnings_about
from runyard.launch.watchdog.stacks import py_spy
from runyard.store import records
from runyard.train.device.hardware import CUDA_REMEDY, cuda_fault, has_fast_bf16
from runyard.train.parallel.group import join_group
from runyard.worker.exit import exit_with

_VALUES = {"cpu": 1 << 22, "cuda": 1 << 26}
_REPEATS = 3


def handle(request: dict[str, Any]) -> Any:
    """This machine alone, outside any run."""
    return msgspec.to_builtins(_survey(Path(request["home"])))


def _survey(home: Path) -> Survey:
    hardware = describe_hardware()
    fault = cuda_fault()
    gpus = [] if fault else list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    places = {"home": home, "cache": cache_dir(), "shared memory": Path("/dev/shm")}
    spaces = {
        name: space_at(path) for name, path in places.items() if name != "shared memory" or path.exists()
    }
    warnings = warnings_about(spaces)
    if py_spy() is None:
        warnings.append("py-spy is missing, so the watchdog cannot read a frozen process's stack.")
    return Survey(
        host=os.uname().nodename,
        versions={"runyard": VERSION, "Python": platform.python_version(), "torch": str(torch.__version__)},
        gpus=gpus,
        precision="bf16" if has_fast_bf16("cuda" if gpus else "cpu") else "fp32",
        interfaces=interfaces(),
        spaces=spaces,
        warnings=warnings,
        faults={fault: CUDA_REMEDY} if fault and this_machine().gpus else {},
        **{name: hardware[name] for name in ("processor", "cpus", "memory")},
    )


def _bandwidth(device: str) -> dict[str, float]:
    """Every rank also exchanges a number with every other, through the library that training uses."""
    rank, ranks, each = dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    received = torch.empty(ranks, device=device)
    dist.all_to_all_single(received, torch.full((ranks,), float(rank), device=device))
    if received.tolist() != list(range(ranks)):
        raise RunyardError(f"rank {rank} received wrong values from the others: {received.tolist()}")
    values = torch.zeros(_VALUES[device], device=device)

    def rate(transfer: Callable[[], object]) -> float:
        times = []
        for _ in range(_REPEATS):
            began = time.perf_counter()
            transfer()
            values[0].item()  # waits for the GPU
            times.append(time.perf_counter() - began)
        return values.nbytes / min(times)

    measured = {f"all-reduce over {ranks} ranks": rate(lambda: dist.all_reduce(values))}
    for first in range(each, ranks, each):  # one node at a time, there and back
        if rank == 0:
            rate(lambda other=first: (dist.recv(values, other), dist.send(values, other)))  # type: ignore[misc]
        elif rank == first:
            measured["to node 0"] = 2 * rate(lambda: (dist.send(values, 0), dist.recv(values, 0)))
    dist.all_reduce(values[:1])  # nobody leaves while others still measure
    values[0].item()
    return measured


def _main() -> int:
    survey = _survey(Path(os.environ["RUNYARD_HOME"]))
    if survey.faults:  # the other nodes would wait for this one's GPUs
        _write(survey)
        return 1
    device = "cuda" if len(survey.gpus) >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    join_group(device)
    if dist.is_initialized():
        survey.bandwidth, survey.chosen_interface = _bandwidth(device), os.environ["GLOO_SOCKET_IFNAME"]
        dist.destroy_process_group()
    if os.environ["LOCAL_RANK"] == "0":
        _write(survey)
    return 0


def _write(survey: Survey) -> None:
    records.write(Path(os.environ["RUNYARD_OUTPUT"], f"node-{os.environ['GROUP_RANK']}.json"), survey)


if __name__ == "__main__":
    exit_with(_main)

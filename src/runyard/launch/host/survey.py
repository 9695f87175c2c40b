"""What `runyard doctor` reports of a node. worker/survey.py adds the parts that need torch."""

import os
import shutil
from pathlib import Path

import psutil

from runyard.base.units import format_size
from runyard.launch.host.interfaces import Interface
from runyard.store.records import Record

_LITTLE = 1 << 30


class Space(Record):
    path: str
    kind: str  # of file system
    free: int


class Survey(Record, kw_only=True):
    host: str
    versions: dict[str, str]
    processor: str
    cpus: int
    memory: int
    gpus: list[str]  # those that torch can use
    precision: str  # what `auto` becomes
    interfaces: list[Interface]
    chosen_interface: str | None = None
    spaces: dict[str, Space]  # the home, the cache and shared memory
    bandwidth: dict[str, float] = {}  # bytes a second, by what was measured
    warnings: list[str] = []
    faults: dict[str, str] = {}  # each with its remedy


def space_at(path: Path) -> Space:
    """Of the file system that holds the path, or would."""
    existing = next(folder for folder in (path, *path.parents) if folder.exists()).resolve()
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if existing.is_relative_to(mount.mountpoint)
    ]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"
    return Space(os.fspath(path), kind, shutil.disk_usage(existing).free)


def warnings_about(spaces: dict[str, Space]) -> list[str]:
    remedies = {
        "home": "Free some with `runyard gc`, or set RUNYARD_HOME.",
        "cache": "Free some with `runyard gc`, or set RUNYARD_CACHE.",
        "shared memory": "NCCL and data loaders need more; give a container --shm-size=1g or --ipc=host.",
    }
    return [
        f"{space.path} has only {format_size(space.free)} free. {remedies[name]}"
        for name, space in spaces.items()
        if space.free < _LITTLE
    ]

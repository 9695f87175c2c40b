"""The queue that all of a user's `runyard` processes on one machine share: a locked file, and no daemon.

An entry lasts as long as the process that owns it, so a crash frees what it held.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from runyard.base.errors import UserError
from runyard.base.processes import ProcessId
from runyard.launch.host.machine import Machine
from runyard.store.run import ATTEMPT_VARIABLE

_ROUNDING = 1e-6


class Entry(msgspec.Struct, kw_only=True):
    run: str  # its folder
    attempt: int
    owner: ProcessId
    cpus: float
    gpus: float
    memory: int
    devices: list[str] | None = None  # None while it waits


class Reservations:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        folder = Path(os.environ.get("RUNYARD_QUEUE") or f"/tmp/runyard-{os.getuid()}")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise UserError(
                f"the queue's folder {folder} is another user's; set RUNYARD_QUEUE to one of yours."
            )
        self._path = folder / f"queue-{os.uname().nodename}.json"
        # A job that itself starts runs would otherwise wait for ever for what it holds.
        self._outer_run = os.path.dirname(os.environ.get(ATTEMPT_VARIABLE, ""))

    def acquire(self, wanted: Entry) -> tuple[list[str] | None, int]:
        """The GPUs granted, or None if the run must wait its turn; and how many others are running."""
        with self._entries() as entries:
            entries[:] = [
                entry for entry in entries if entry.run != wanted.run or entry.attempt >= wanted.attempt
            ]
            mine = next((entry for entry in entries if entry.run == wanted.run), None)
            if mine is None:
                entries.append(mine := wanted)
            counted = [entry for entry in entries if entry.run != self._outer_run]
            if mine.devices is None:
                mine.devices = grant(self._machine, counted, mine)
            return mine.devices, sum(entry.devices is not None and entry is not mine for entry in counted)

    def pass_to(self, run: str, owner: ProcessId) -> None:
        with self._entries() as entries:
            for entry in entries:
                if entry.run == run:
                    entry.owner = owner

    def withdraw(self, run: str, owner: ProcessId) -> None:
        with self._entries() as entries:
            entries[:] = [entry for entry in entries if (entry.run, entry.owner) != (run, owner)]

    @contextlib.contextmanager
    def _entries(self) -> Iterator[list[Entry]]:
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            before = file.read()
            try:
                entries = msgspec.json.decode(before.partition(b"\n")[0], type=list[Entry])
            except msgspec.DecodeError:  # new, or cut short by a power cut that also ended every owner
                entries = []
            entries = [entry for entry in entries if entry.owner.find() is not None]
            yield entries
            if (after := msgspec.json.encode(entries) + b"\n") != before:
                file.seek(0)
                file.write(after)
                file.truncate()


def grant(machine: Machine, entries: list[Entry], mine: Entry) -> list[str] | None:
    """First come, first served, except that a job may pass one that waits for something it does not want."""
    cpus, memory = machine.cpus + _ROUNDING, float(machine.memory)
    free = dict.fromkeys(machine.gpus, 1 + _ROUNDING)
    running = [entry for entry in entries if entry.devices is not None]
    for entry in [*running, *(entry for entry in entries if entry.devices is None)]:
        devices = _pick_gpus(free, entry.gpus) if entry.devices is None else entry.devices
        if entry is mine:
            return devices if entry.cpus <= cpus and entry.memory <= memory else None
        if devices is None:
            free = dict.fromkeys(free, 0.0)  # kept for it as they come free
            continue
        cpus -= entry.cpus
        memory = max(0, memory - entry.memory)
        for device in free.keys() & devices:
            free[device] -= min(entry.gpus, 1)
    return None


def _pick_gpus(free: dict[str, float], wanted: float) -> list[str] | None:
    """Fractions go to the fullest GPU that fits, which keeps whole ones free."""
    needed = int(-(-wanted // 1))
    fitting = sorted((device for device in free if free[device] >= min(wanted, 1)), key=free.__getitem__)
    return fitting[:needed] if len(fitting) >= needed else None

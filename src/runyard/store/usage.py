"""What a job used over time: CPU, memory and GPU. It is kept apart from metrics, so it ranks no run."""

import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from runyard.base.files import write_atomic
from runyard.store.run import Attempt, Run

USAGE = "usage.jsonl"
MOST_SAMPLES = 1024  # in one file


class Usage(msgspec.Struct, omit_defaults=True):
    """One node's use during the `seconds` that ended at `time`, in Unix seconds."""

    time: float
    seconds: float
    cpus: float  # the mean number of busy cores
    memory: int  # the peak, in bytes
    gpu_percent: float | None = None  # the mean over time, and over the GPUs that the job may use
    gpu_memory: int | None = None  # the peak of their sum, in bytes


class UsageWriter:
    """Appends samples. When the file is full, neighbours are joined, and later ones cover twice as long."""

    def __init__(self, attempt: Attempt, node: int = 0) -> None:
        self._path = _path_of(attempt, node)
        self._kept: list[Usage] = []
        self._waiting: list[Usage] = []
        self._stride = 1

    def add(self, sample: Usage) -> None:
        self._waiting.append(sample)
        if len(self._waiting) >= self._stride:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        self._kept.append(joined(self._waiting))
        self._waiting = []
        encode = msgspec.json.Encoder().encode_lines
        if len(self._kept) < MOST_SAMPLES:
            with self._path.open("ab") as file:
                file.write(encode(self._kept[-1:]))
        else:
            self._kept = [joined(self._kept[start : start + 2]) for start in range(0, len(self._kept), 2)]
            self._stride *= 2
            write_atomic(self._path, encode(self._kept))


def attempt_usage(attempt: Attempt, node: int = 0) -> Iterator[Usage]:
    path = _path_of(attempt, node)
    if not path.is_file() or path.is_symlink():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                yield msgspec.json.decode(line, type=Usage)
            except (msgspec.DecodeError, UnicodeDecodeError):  # half written
                continue


def run_usage(run: Run, node: int = 0) -> list[Usage]:
    """The samples of every attempt, oldest first."""
    return [sample for attempt in run.attempts() for sample in attempt_usage(attempt, node)]


def joined(samples: list[Usage]) -> Usage:
    """One sample that covers them all."""
    on_gpu = [(one.gpu_percent, one.seconds) for one in samples if one.gpu_percent is not None]
    return Usage(
        time=samples[-1].time,
        seconds=round(math.fsum(one.seconds for one in samples), 3),
        cpus=_mean([(one.cpus, one.seconds) for one in samples]),
        memory=max(one.memory for one in samples),
        gpu_percent=_mean(on_gpu) if on_gpu else None,
        gpu_memory=max((one.gpu_memory for one in samples if one.gpu_memory is not None), default=None),
    )


def _mean(weighted: list[tuple[float, float]]) -> float:
    total = sum(weight for _, weight in weighted)
    return round(sum(value * weight for value, weight in weighted) / total, 3) if total else 0.0


def _path_of(attempt: Attempt, node: int) -> Path:
    return (attempt.node_path(node) if node else attempt.path) / USAGE

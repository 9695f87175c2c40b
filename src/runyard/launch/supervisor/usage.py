"""Samples the CPU, memory and GPU use of a job's processes on this node.

It samples every one to ten seconds, or less often if that would cost over 0.2% of a core. Neighbouring
samples are joined to keep at most 1,024. On Linux, memory that processes share counts once.
"""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from runyard.launch.host.process_tree import ProcessTree
from runyard.store.usage import Usage, UsageWriter

_FIRST_SECONDS = 1.0
_SLOWEST_SECONDS = 10.0
_SHARE_OF_A_CORE = 0.002  # a job of many processes is sampled less often
_LAST_SAMPLE_SECONDS = 1.0


class UsageSampler:
    """It has a thread of its own, since a hung GPU driver or mount must not hold up the supervisor."""

    def __init__(self, tree: ProcessTree, writer: UsageWriter, gpus: list[str]) -> None:
        self._tree, self._writer, self._gpu_names = tree, writer, gpus
        self._began = self._sampled_at = time.monotonic()
        self._cpu_seconds = _reaped_cpu_seconds()
        self._gpus: list[Any] | None = None
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_over, name="usage", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_over.set()
        self._thread.join(_LAST_SAMPLE_SECONDS)

    def _sample_until_over(self) -> None:
        rest = _FIRST_SECONDS
        while not self._is_over.wait(rest):
            before = time.thread_time()
            with contextlib.suppress(OSError, psutil.Error):  # a full disk shows in the log's own failure
                if (sample := self._sample()) is not None:
                    self._writer.add(sample)
            by_age = min(max(_FIRST_SECONDS, (time.monotonic() - self._began) / 30), _SLOWEST_SECONDS)
            rest = max(by_age, (time.thread_time() - before) / _SHARE_OF_A_CORE)
        with contextlib.suppress(OSError):
            self._writer.flush()

    def _sample(self) -> Usage | None:
        cpu_seconds, memory = _reaped_cpu_seconds(), 0
        for process in self._tree.listed():
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])  # with the children that it has waited for
                memory += _memory_of(process)
        if not memory:  # the job has just ended
            return None
        now = time.monotonic()
        seconds, spent = now - self._sampled_at, max(0.0, cpu_seconds - self._cpu_seconds)
        self._sampled_at, self._cpu_seconds = now, max(cpu_seconds, self._cpu_seconds)
        return Usage(round(time.time(), 3), round(seconds, 3), spent / seconds, memory, *self._gpu_use())

    def _gpu_use(self) -> tuple[float | None, int | None]:
        """Of whole NVIDIA cards, so a job that shares one sees the other's use too."""
        if not self._gpu_names:
            return None, None
        import pynvml

        try:
            if self._gpus is None:
                pynvml.nvmlInit()
                self._gpus = [
                    pynvml.nvmlDeviceGetHandleByIndex(int(name))
                    if name.isdecimal()
                    else pynvml.nvmlDeviceGetHandleByUUID(name)
                    for name in self._gpu_names
                ]
            percents = [pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in self._gpus]
            used = sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in self._gpus)
        except pynvml.NVMLError:  # no driver, or a slice of a card
            return None, None
        return sum(percents) / len(percents), used


def _reaped_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _memory_of(process: psutil.Process) -> int:
    """Linux's proportional size where there is one, since forked data loaders share most of their pages."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_bytes().splitlines():
            if line.startswith(b"Pss:"):
                return int(line.split()[1]) << 10
    return int(process.memory_info().rss)

"""Names a process so that a reused pid is never mistaken for it."""

import functools
import os

import msgspec
import psutil


class ProcessId(msgspec.Struct, frozen=True):
    host: str
    pid: int
    born: float  # seconds after boot, which a change of the clock leaves alone
    pid_space: str = ""  # containers can share a host name without sharing pids

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(os.uname().nodename, pid, _born(psutil.Process(pid)), _pid_space())

    @classmethod
    def own(cls) -> "ProcessId":
        return cls.of(os.getpid())

    @property
    def is_local(self) -> bool:
        return (self.host, self.pid_space) == (os.uname().nodename, _pid_space())

    def find(self) -> psutil.Process | None:
        """The process, if it is on this machine and has not ended."""
        if not self.is_local:
            return None
        try:
            process = psutil.Process(self.pid)
            if abs(_born(process) - self.born) < 1.5 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        except psutil.Error:
            pass
        return None

    def is_frozen(self) -> bool:
        try:
            return (process := self.find()) is not None and process.status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False


def usable_cpus() -> int:
    """The CPUs that this process may use, after affinity and a container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as limit:
            quota, period = limit.read().split()
        return max(1, min(cpus, -(-int(quota) // int(period))))
    except (OSError, ValueError):  # no control group, or a quota of "max"
        return cpus


def _born(process: psutil.Process) -> float:
    return round(process.create_time() - psutil.boot_time(), 2)


@functools.cache
def _pid_space() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def visible_gpus() -> tuple[str, ...] | None:
    """Those that CUDA_VISIBLE_DEVICES names. None if it is not set."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return tuple(name.strip() for name in visible.split(",") if name.strip() not in ("", "-1", "NoDevFiles"))

"""Finds out what each rank on this node is doing. It reads only /proc and memory, never the run's folder."""

import contextlib
import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import psutil

from runyard.launch.host.threads import map_in_threads
from runyard.launch.job.process import RankProcess
from runyard.launch.watchdog.blame import FINALIZE
from runyard.store.records import Frame, ProcessState, RankState

_SAMPLE_SECONDS = 0.5
_ANSWER_SECONDS = 3.0
_PY_SPY_SECONDS = 10.0
_DEEPEST = 100
_BUSY_SHARE = 0.05
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")
_PHASES_IN_STACKS = {
    "compile": re.compile(r"/torch/(_inductor/(compile_fx|codecache|async_compile)|_dynamo/convert_frame)"),
    "start": re.compile(r"^<frozen importlib"),
    "save": re.compile(r" in _?(async_)?save"),
    "evaluate": re.compile(r" in (?!\w*train)(\w*(evaluat|validat)|_?eval(_|$))"),
}
_COMMUNICATING = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous|c10d_logger)\.py|/torch/autograd/function\.py"
    r"|/horovod/(common|torch|tensorflow|_?keras|mxnet)/"
)
_MPI_CALL = re.compile(r"P?(MPI_[A-Z]\w+)")


class _Collective(msgspec.Struct):
    """An entry of torch's flight recorder."""

    profiling_name: str
    time_created_ns: int
    input_sizes: list[list[int]] = []
    state: str = ""
    retired: bool = False

    def __str__(self) -> str:
        name = self.profiling_name.rpartition(":")[2].lstrip("_")
        return f"{name} of {self.input_sizes[0]}" if self.input_sizes and name != "barrier" else name


class _Answer(msgspec.Struct):
    """From job/python_hook/runyard_ranks.py."""

    stack: list[Frame]
    source: str = ""  # of the innermost frame
    collectives: list[_Collective] = []
    mpi_call: str = ""  # from py-spy


def inspect_ranks(
    ranks: list[RankProcess], members: list[psutil.Process], folder: Path, host: str
) -> list[RankState]:
    started = {rank.number: rank for rank in ranks}
    families = _families(members, ranks)
    before = {number: _effort(family) for number, family in families.items()}
    time.sleep(_SAMPLE_SECONDS)
    states = {number: _state(family, before[number]) for number, family in families.items()}

    def describe(number: int) -> RankState:
        family = families[number]
        main = next(filter(_is_python, family), None)
        is_running = states[number] != "frozen"
        answer = (is_running and _ask(folder / f"rank-{number}")) or _spy_on(main, may_pause=is_running)
        if main and not answer.stack and (folder / f"finalizing-{number}").exists():
            answer.mpi_call = FINALIZE
        made = sorted(answer.collectives, key=lambda entry: entry.time_created_ns)
        pending = next((entry for entry in made if not entry.retired and entry.state != "completed"), None)
        rank = started.get(number)
        pulse = rank.pulse.read() if rank else None
        in_stack = _phase_in(answer.stack)
        return RankState(
            rank=number,
            host=host,
            pid=(main or family[0]).pid,
            state=states[number],
            step=rank.step() if rank else None,
            phase=pulse.phase if pulse and pulse.beats and pulse.phase != "step" else in_stack,
            collective=str(pending) if pending else answer.mpi_call or _collective_in(answer),
            precedents=sum(str(entry) == str(pending) for entry in made) - 1 if pending else 0,
            collective_age=time.time() - made[-1].time_created_ns / 1e9 if made else None,
            stack=answer.stack[:_DEEPEST],
        )

    return map_in_threads(describe, sorted(families), at_once=16)


def py_spy() -> str | None:
    return shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")


def _families(members: list[psutil.Process], ranks: list[RankProcess]) -> dict[int, list[psutil.Process]]:
    """Each rank's processes, oldest first, whether runyard started it or the job's torchrun or mpirun did."""
    numbers, parents, births = {}, {}, {}
    default = ranks[0].number if ranks else None
    # Surer than its variables, which a process that renames itself overwrites.
    sessions = {rank.process.pid: rank.number for rank in ranks} if len(ranks) > 1 else {}
    for process in members:
        with contextlib.suppress(psutil.Error, OSError):
            births[process], parents[process.pid] = process.create_time(), process.ppid()
            numbers[process.pid] = sessions.get(os.getsid(process.pid), _rank_in(process.environ()))
    launchers = set()
    for pid, number in numbers.items():
        if number is not None and numbers.get(parents[pid], number) != number:
            while (pid := parents[pid]) in numbers:
                launchers.add(pid)
    if any(number is not None for number in numbers.values()):
        default = None  # what has no rank then serves the launcher
    families = defaultdict(list)
    for process in sorted(births, key=lambda process: (births[process], process.pid)):
        number = default if default is not None else numbers.get(process.pid)
        if number is not None and process.pid not in launchers:
            families[number].append(process)
    return families


def _rank_in(env: dict[str, str]) -> int | None:
    """What is only inherited comes last: srun may give the supervisor its node's number as PMI_RANK."""
    given = [name for name in _RANK_VARIABLES if env.get(name, "").isdecimal()]
    return int(env[min(given, key=lambda name: env[name] == os.environ.get(name))]) if given else None


def _effort(family: list[psutil.Process]) -> tuple[float, int]:
    """CPU seconds, and bytes that went to or came from a disk."""
    seconds, moved = 0.0, 0
    for process in family:
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS counts no I/O
            seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            moved += counters.read_bytes + counters.write_bytes
    return seconds, moved


def _state(family: list[psutil.Process], before: tuple[float, int]) -> ProcessState:
    statuses = set()
    for process in family:
        with contextlib.suppress(psutil.Error):
            statuses.add(process.status())
    if statuses & {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP}:
        return "frozen"
    seconds, moved = _effort(family)
    has_worked = seconds - before[0] > _BUSY_SHARE * _SAMPLE_SECONDS or moved > before[1]
    if has_worked or psutil.STATUS_RUNNING in statuses:
        return "busy"
    return "blocked on I/O" if psutil.STATUS_DISK_SLEEP in statuses else "idle"


def _is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "python" in os.path.basename(process.exe()).lower()
    return False


def _ask(path: Path) -> _Answer | None:
    with contextlib.suppress(OSError, msgspec.DecodeError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        connection.connect(str(path))
        with connection.makefile("rb") as answer:
            return msgspec.json.decode(answer.read(), type=_Answer)
    return None


def _spy_on(process: psutil.Process | None, *, may_pause: bool) -> _Answer:
    """For a Python that is frozen, holds its lock, or does not use torch.distributed."""
    if process is None or (program := py_spy()) is None:
        return _Answer([])
    command = [program, "dump", "--json", "--full-filenames", "--pid", str(process.pid)]
    # A rank spins as it waits in MPI, so only native frames tell that from work. Reading them pauses it.
    native = ["--native"] if may_pause and _has_mpi(process) else []
    for mode in (*native, *["--nonblocking"] * 3):  # a running process can change its stack under the reader
        try:
            result = subprocess.run([*command, mode], capture_output=True, timeout=_PY_SPY_SECONDS, cwd="/")
            threads: list[dict[str, Any]] = msgspec.json.decode(result.stdout)
        except (OSError, subprocess.TimeoutExpired):
            break
        except msgspec.DecodeError:
            continue
        named = (thread for thread in threads if thread.get("thread_name") == "MainThread")
        frames = next(named, threads[-1])["frames"] if threads else []
        stack = [
            Frame(frame["filename"], frame["line"], frame["name"])
            for frame in frames
            if not frame.get("module")
        ]
        inner = itertools.takewhile(lambda frame: frame.get("module"), frames)
        calls = [call[1] for frame in inner if (call := _MPI_CALL.fullmatch(frame["name"]))]
        return _Answer(stack, mpi_call=calls[-1] if calls else "")
    return _Answer([])


def _has_mpi(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return b"/libmpi" in Path(f"/proc/{process.pid}/maps").read_bytes()
    return False


def _phase_in(stack: list[Frame]) -> str:
    frames = list(map(str, stack))
    return next((phase for phase, sign in _PHASES_IN_STACKS.items() if any(map(sign.search, frames))), "")


def _collective_in(answer: _Answer) -> str:
    """What the flight recorder misses: meeting at the start, and sending from one rank to another."""
    frames = (frame for frame in answer.stack if not frame.file.endswith("runyard_ranks.py"))
    inside = itertools.takewhile(lambda frame: _COMMUNICATING.search(frame.file), frames)
    calls = [frame.function for frame in inside if frame.function not in ("wrapper", "apply", "<module>")]
    return calls[-1] if calls else "wait" if ".wait()" in answer.source else ""

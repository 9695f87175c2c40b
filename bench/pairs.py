"""Runs whole commands, each in a scratch home with an empty cache, and compares two of them."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from runyard.store.home import Home
from runyard.store.metrics import history

T = TypeVar("T")


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int  # resident, over the command and all that it started
    rows: list[dict[str, Any]]  # its metrics


def run_runyard(*arguments: str) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        seconds, peak, _ = watch([sys.executable, "-m", "runyard", "run", *arguments], scratch)
        return Measured(seconds, peak, history(Home(Path(scratch, "home")).run("last")))


def run_peer(script: str, *arguments: str) -> Measured:
    """A script in this folder, whose last line of output is its metrics as JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        seconds, peak, output = watch(
            [sys.executable, str(Path(__file__).with_name(script)), *arguments], scratch
        )
        return Measured(seconds, peak, json.loads(output.splitlines()[-1]))


def alternate(ours: Callable[[], T], theirs: Callable[[], T], pairs: int) -> list[tuple[T, T]]:
    """Each side goes first in every other pair, so that a drift in the machine's speed favours neither."""
    results = []
    for pair in range(pairs):
        print(f"  pair {pair + 1} of {pairs}", file=sys.stderr, flush=True)
        results.append((theirs(), ours())[::-1] if pair % 2 else (ours(), theirs()))
    return results


def show(label: str, values: Iterable[float], digits: int = 2, note: str = "") -> None:
    """Print the median, and the range."""
    low, *_, high = found = sorted(list(values) * 2)
    spread = f"({low:.{digits}f} to {high:.{digits}f})" if len(found) > 2 else ""
    print(f"  {label:<44}{statistics.median(found):>9.{digits}f}  {spread:<19} {note}".rstrip(), flush=True)


def scratch_environment(scratch: str) -> dict[str, str]:
    places = {f"RUNYARD_{name.upper()}": f"{scratch}/{name}" for name in ("home", "cache", "queue")}
    return {**os.environ, **places}


def watch(command: list[str], scratch: str) -> tuple[float, int, str]:
    output, errors = Path(scratch, "output"), Path(scratch, "errors")
    with output.open("wb") as out, errors.open("wb") as err:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(
            command, cwd=scratch, env=scratch_environment(scratch), stdout=out, stderr=err
        )
        while process.poll() is None:
            peak = max(peak, _resident(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{errors.read_text()[-3000:]}")
    return seconds, peak, output.read_text()


def _resident(pid: int) -> int:
    """The sum of each live process's own high-water mark, which sampling cannot miss."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            try:
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += 1024 * int(status.partition("VmHWM:")[2].split()[0])
            except (OSError, IndexError):  # not Linux, or it has just ended
                total += process.memory_info().rss
    return total

"""python -m bench.growth: what ten times the data, steps, runs and trials cost."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.launcher import copy_run
from bench.pairs import scratch_environment

_SMALLEST = [
    "model.layers=1",
    "model.width=16",
    "train.batch_size=1",
    "train.eval_every=null",
    "resources.cpus=1",
]
Cost = tuple[float, float]  # processor seconds of all its processes, and the peak MB of the largest


def _cost(scratch: str, *words: str) -> Cost:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-m", "runyard", *words]
    process = subprocess.Popen(command, cwd=scratch, env=scratch_environment(scratch), **quiet)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"runyard {' '.join(words)[:200]} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def _data(scratch: str, megabytes: int) -> Cost:
    with Path(scratch, "text.txt").open("w") as text:
        text.writelines("the quick brown fox\n" * 50_000 for _ in range(megabytes))
    return _cost(scratch, "run", "gpt2-tiny", *_SMALLEST, "data.train=text.txt", "train.steps=1")


def _steps(scratch: str, steps: int) -> Cost:
    Path(scratch, "text.txt").write_text("the quick brown fox\n" * 500)
    length = [f"train.steps={steps}", "train.log_every=1"]
    return _cost(scratch, "run", "gpt2-tiny", *_SMALLEST, "data.train=text.txt", *length)


def _runs(scratch: str, runs: int) -> Cost:
    _cost(scratch, "run", "--", "sh", "-c", "echo step=9 loss=1", "sh", "--setting0=0")
    copy_run(Path(scratch, "home"), runs)
    return _cost(scratch, "ls")


def _trials(scratch: str, trials: int) -> Cost:
    grid = [f"{key}={','.join(map(str, range(size)))}" for key, size in (("a", 100), ("b", trials // 100))]
    return _cost(
        scratch, "plan", "--sweep", grid[0], "--sweep", grid[1], "--", "train", "--a", "0", "--b", "0"
    )


_ROWS: list[tuple[str, Callable[[str, int], Cost], int]] = [
    ("MB of text, one step", _data, 100),
    ("steps, each logged", _steps, 500),
    ("runs, listed", _runs, 2_000),
    ("trials, planned", _trials, 10_000),
]

if __name__ == "__main__":
    for label, measure, usual in _ROWS:
        for size in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                seconds, peak = measure(folder, size)
            print(f"{size:>9,} {label:<24}{seconds:>7.1f} s{peak:>7.0f} MB", flush=True)

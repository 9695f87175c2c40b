"""python -m bench.table: `table --at best` over many long runs."""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from bench.launcher import copy_run
from bench.pairs import scratch_environment, show
from runyard.store.metrics import LOGGED

_RUNYARD = [sys.executable, "-m", "runyard"]


@click.command()
@click.option("--runs", default=1000, show_default=True)
@click.option("--rows", default=10_000, show_default=True)
@click.option("--repeats", default=3, show_default=True)
def main(runs: int, rows: int, repeats: int) -> None:
    """The runs' metrics are hard links to one file, so they are read from memory and not from a disk."""
    for every in (1, 100):
        with tempfile.TemporaryDirectory() as scratch:
            best = _fill_home(scratch, runs, rows, every)
            print(f"{runs:,} runs of {rows:,} rows, validated in one row of {every}", flush=True)
            times = [_timed_table(scratch, runs, best) for _ in range(repeats)]
            show("table --at best, seconds", (wall for wall, _ in times))
            show("processor seconds", (processor for _, processor in times))


def _fill_home(scratch: str, runs: int, rows: int, every: int) -> float:
    """Returns the test accuracy at the best step."""
    draw, lines = random.Random(0), []
    for step in range(1, rows + 1):
        lines.append({"step": step, "train/loss": draw.random(), "lr": draw.random() / 1000})
        if step % every == 0:
            lines[-1] |= {"valid/loss": draw.random(), "test/accuracy": draw.random()}
        lines[-1]["_time"] = round(time.time(), 3)
    source = Path(scratch, "rows.jsonl")
    source.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    (project := Path(scratch, "project")).mkdir()
    script = f'cp {source} "$RUNYARD_ATTEMPT/{LOGGED}"'
    command = [*_RUNYARD, "run", "--", "sh", "-c", script, "sh", "--setting0", "1"]
    environment = scratch_environment(scratch)
    subprocess.run(
        command, cwd=project, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True
    )
    copy_run(Path(scratch, "home"), runs)
    os.sync()
    return min(lines, key=lambda line: line.get("valid/loss", 1))["test/accuracy"]


def _timed_table(scratch: str, runs: int, best: float) -> tuple[float, float]:
    command = [*_RUNYARD, "table", "-m", "test/accuracy", "--at", "best", "--json"]
    used, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    output = subprocess.check_output(command, cwd=scratch, env=scratch_environment(scratch))
    times = time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    if [row["metrics"]["test/accuracy"]["mean"] for row in json.loads(output)] != [best] * runs:
        sys.exit("the table is wrong")
    return times


if __name__ == "__main__":
    main()

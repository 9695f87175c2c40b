"""python -m bench.gpu [117M] [1558M] [small]: training steps on one GPU with 80 GB, beside a peer.

Each side runs in a fresh process, and three intervals are timed after one that includes compiling. runyard's
side is `runyard run`, timed by the clock between its log rows.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import psutil

from bench.cases import GPT2_117M, Case
from bench.pairs import alternate, run_peer, scratch_environment, show
from runyard.store.metrics import LOGGED, TIME, RowReader

Rows = list[dict[str, Any]]

_WARM_UP = 1  # intervals
_SMALL = {"vocab_size": 65, "layers": 6, "width": 384, "heads": 6, "context": 256, "bias": False}
_1558M = {**GPT2_117M, "layers": 48, "width": 1600, "heads": 25}


def _case(model: dict[str, int], batch: int, micro_batch: int, peer_micro_batch: int, steps: int) -> Case:
    sizes = {"batch": batch, "micro_batch": micro_batch, "peer_micro_batch": peer_micro_batch}
    return Case(model=model, device="cuda", precision="bf16", steps=steps, intervals=_WARM_UP + 3, **sizes)


_ROWS = {  # the case and its peer
    "117M": (_case(GPT2_117M, 64, 64, 64, steps=10), "compiled_loop.py"),
    "1558M": (_case(_1558M, 64, 16, 8, steps=1), "hf_trainer.py"),
    "small": (_case(_SMALL, 64, 64, 64, steps=100), "compiled_loop.py"),
}


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(_ROWS)))
@click.option("--pairs", type=click.IntRange(1), default=5, show_default=True, help="Alternating pairs.")
def main(rows: tuple[str, ...], pairs: int) -> None:
    """Measure the given rows, or all of them, on an idle GPU."""
    for name in rows or _ROWS:
        report(name, *_ROWS[name], pairs)


def report(name: str, case: Case, peer: str, pairs: int) -> None:
    print(f"GPT {name} step, {case.batch} x {case.model['context']} tokens, beside {peer}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        tokens = case.write_tokens(folder)
        results = alternate(
            lambda: _first_rows(case, tokens), lambda: run_peer(peer, tokens, case.for_peer()).rows, pairs
        )
    speeds = [(_own_speed(ours), _peers_speed(theirs)) for ours, theirs in results]
    show("runyard, tokens/s", (ours for ours, _ in speeds), 0)
    show("peer, tokens/s", (theirs for _, theirs in speeds), 0)
    show("runyard / peer, speed", (ours / theirs for ours, theirs in speeds))
    for metric in ("gpu/mfu", "gpu/utilization", "gpu/memory_gb"):
        if metric in results[0][0][-1]:
            show(f"runyard, {metric}", (ours[-1][metric] for ours, _ in results))
    show("peer, gpu/memory_gb", (theirs[-1].get("gpu/memory_gb", 0) for _, theirs in results))
    losses = {tuple(row["train/loss"] for row in ours) for ours, _ in results}
    if len(losses) > 1:
        sys.exit(f"runyard's runs differ: {losses}")
    print(f"  runyard's last loss: {losses.pop()[-1]!r}" + ", with the same bits in each run" * (pairs > 1))


def _first_rows(case: Case, tokens: str) -> Rows:
    """Of a run that is then killed, since its checkpoint would take longer than the measurement."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        command = [sys.executable, "-m", "runyard", "run", *case.job(tokens), "train.steps=1000000"]
        launcher = subprocess.Popen(
            command, cwd=scratch, env=scratch_environment(scratch), stdout=log, stderr=log
        )
        reader, rows = RowReader(Path(scratch, "home/1/attempt-1", LOGGED), timed=True), []
        try:
            while len(rows) < case.intervals:
                if launcher.poll() is not None:
                    sys.exit(f"{' '.join(command)} failed:\n{Path(log.name).read_text()[-3000:]}")
                time.sleep(0.1)
                rows += reader.read()
        finally:
            _kill(launcher)
    return rows[: case.intervals]


def _kill(launcher: subprocess.Popen[bytes]) -> None:
    if launcher.poll() is None:
        root = psutil.Process(launcher.pid)
        processes = [root, *root.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=3)  # until their GPU memory is free


def _own_speed(rows: Rows) -> float:
    """By the clock between rows, so that everything the loop does is counted."""
    first, last = rows[_WARM_UP - 1], rows[-1]
    return (last["tokens"] - first["tokens"]) / (last[TIME] - first[TIME])


def _peers_speed(rows: Rows) -> float:
    return statistics.harmonic_mean(row["tokens_per_s"] for row in rows[_WARM_UP:])


if __name__ == "__main__":
    main()

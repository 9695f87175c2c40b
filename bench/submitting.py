"""python -m bench.submitting: 1,000 trials given to the test cluster's Slurm, beside submitit. Needs root."""

import compileall
import importlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from bench.pairs import alternate, show

_PROGRAMS = ("sbatch", "squeue", "scontrol", "sacct", "sinfo", "srun", "scancel")
# Its partition starts nothing, so that running jobs do not take the processors from what is measured.
_TARGETS = "targets: {slurm: {partition: closed, time: 5m}}"
_SUBMITIT = """
import sys, submitit
executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
executor.update_parameters(slurm_partition="closed", timeout_min=5)
executor.map_array(submitit.helpers.CommandFunction(["echo"]), map(str, range(int(sys.argv[1]))))
"""


@click.command()
@click.option("--trials", type=click.IntRange(2, 1000), default=1000, show_default=True)
@click.option("--pairs", type=click.IntRange(1), default=5, show_default=True)
def main(trials: int, pairs: int) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    script = importlib.import_module("support.cluster")
    if reason := script.obstacle(*importlib.import_module("support.cluster_slurm").PROGRAMS):
        sys.exit(reason)
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)  # as an installed package is
    sweep = ["--sweep", f"x={','.join(map(str, range(trials)))}", "--", "echo", "{x}"]
    ours = ["-m", "runyard", "run", "--on", "slurm", "--detach", *sweep]
    with tempfile.TemporaryDirectory(prefix="cluster") as folder:
        cluster = script.Cluster(folder)
        try:
            cluster.start("slurm", max_array_size=1001)
            results = alternate(
                lambda: _submit(cluster, ours, trials),
                lambda: _submit(cluster, ["-c", _SUBMITIT, str(trials)], trials),
                pairs,
            )
        finally:
            cluster.stop()
    print(f"Submitting {trials:,} trials to Slurm; whole commands")
    for side, (name, note) in enumerate((("runyard", ""), ("submitit", ""))):
        show(f"{name}, seconds", (pair[side][0] for pair in results), note=note)
        show(f"{name}, calls of Slurm's commands", (pair[side][1] for pair in results), 0)
    show("submitit / runyard", (theirs[0] / own[0] for own, theirs in results))


def _submit(cluster: Any, arguments: list[str], trials: int) -> tuple[float, int]:
    """The seconds that Python takes with these arguments, and how often it calls Slurm."""
    with tempfile.TemporaryDirectory() as scratch:
        project, counters, calls = (Path(scratch, name) for name in ("project", "counters", "calls"))
        project.mkdir()
        counters.mkdir()
        (project / "runyard.yaml").write_text(_TARGETS)
        for program in _PROGRAMS:
            (counters / program).write_text(
                f'#!/bin/sh\necho >> {calls}\nexec {shutil.which(program)} "$@"\n'
            )
            (counters / program).chmod(0o755)
        activated = f"{counters}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {"PATH": activated, "RUNYARD_HOME": f"{project}/runs"}
        os.sync()  # so that neither side flushes what the other left
        started = time.perf_counter()
        cluster.run("login", sys.executable, *arguments, env={**env, "XDG_CONFIG_HOME": scratch}, cwd=project)
        seconds = time.perf_counter() - started
        queued = len(cluster.run("login", "squeue", "--noheader", "--array").stdout.splitlines())
        if queued != trials:
            sys.exit(f"Slurm has {queued} jobs, not {trials}")
        cluster.run("login", "scancel", "--me")
        return seconds, len(calls.read_text())


if __name__ == "__main__":
    main()

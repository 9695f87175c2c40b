"""Start-up, planning, listing, the overhead of a job, and the supervisor's memory."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.pairs import alternate, show

_RUNYARD = [sys.executable, "-m", "runyard"]
_TRIALS, _RUNS, _JOBS, _REPEATS = 10_000, 10_000, 200, 5
# Prints lines of a given length, then the high-water mark of its parent, which is the supervisor.
_LOUD = """
import os, sys
block = (b"x" * (int(sys.argv[2]) - 1) + b"\\n") * 1000
for _ in range(int(sys.argv[1]) // len(block)):
    sys.stdout.buffer.write(block)
print("\\nkilobytes=" + open(f"/proc/{os.getppid()}/status").read().partition("VmHWM:")[2].split()[0])
"""


def report(pairs: int) -> None:
    print("Launcher; whole commands", flush=True)
    _answering()
    _listing()
    _overhead(pairs)
    _loud_job()


def copy_run(home: Path, total: int) -> None:
    """Fills a home with copies of run 1, each with a setting of its own."""
    first = home / "1"
    record = json.loads((first / "run.json").read_text())
    outcome = (first / "attempt-1/outcome.json").read_text()
    for number in range(2, total + 1):
        copy = shutil.copytree(first, home / str(number), copy_function=os.link)
        record["id"] = record["job"]["config"]["setting0"] = number
        files = {"run.json": json.dumps(record, indent=1), "attempt-1/outcome.json": outcome}
        for name, content in files.items():
            (copy / name).unlink()
            (copy / name).write_text(content)


def _answering() -> None:
    values = ",".join(map(str, range(1, 101)))
    recipe = ["gpt2-tiny", "--sweep", f"train.seed={values}", "--sweep", f"train.steps={values}"]
    command = ["--sweep", f"a={values}", "--sweep", f"b={values}", "--", "train", "--a", "0", "--b", "0"]
    with _project() as project:
        for label, words, limit in (
            ("--help", ["--help"], 0.5),
            ("plan gpt2-tiny", ["plan", "gpt2-tiny"], 0.5),
            (f"plan, {_TRIALS:,} trials of a command", ["plan", "--json", *command], 2),
            (f"plan, {_TRIALS:,} trials of a recipe", ["plan", "--json", *recipe], 2),
        ):
            times = [_timed([*_RUNYARD, *words], project) for _ in range(_REPEATS)]
            show(f"{label}, seconds", times, note=f"under {limit}")


def _listing() -> None:
    """Copies of one real run of a command with ten settings and three metrics."""
    with _project() as project:
        settings = [f"--setting{number}=0.5" for number in range(10)]
        _timed([*_RUNYARD, "run", "--", "sh", "-c", "echo step=9 a=1 b=2 c=3", "sh", *settings], project)
        copy_run(project / "runs", _RUNS)
        for words in (["ls"], ["ls", "--json", "--sort", "a"]):
            times = [_timed([*_RUNYARD, *words], project) for _ in range(_REPEATS)]
            show(f"{' '.join(words)}, {_RUNS:,} runs, seconds", times, note="under 1")


def _overhead(pairs: int) -> None:
    values = ",".join(map(str, range(_JOBS)))

    def ours(*words: str) -> float:
        with _project() as project:
            return _timed([*_RUNYARD, "run", "--sweep", f"x={values}", *words, "x=0"], project) / _JOBS

    def hydra() -> float:
        app = [sys.executable, str(Path(__file__).with_name("hydra_app.py"))]
        with _project() as project:
            return (
                _timed([*app, "--multirun", "hydra/launcher=submitit_local", f"+x={values}"], project) / _JOBS
            )

    serial = ours("sweep.parallel=1", "--", "true")
    show(f"{_JOBS} jobs of `true` in turn, seconds each", [serial], 3, note="under 0.3")
    results = alternate(lambda: ours("--", sys.executable, "-c", "pass"), hydra, pairs)
    show(f"{_JOBS} empty Python jobs, seconds each", (own for own, _ in results), 3)
    show("Hydra with submitit_local, seconds each", (other for _, other in results), 3)
    show("Hydra / runyard", (other / own for own, other in results), 1)


def _loud_job() -> None:
    for label, size in (("10 MB", 10**7), ("1 GB", 10**9)):
        with _project() as project:
            seconds = _timed([*_RUNYARD, "run", "--", sys.executable, "-c", _LOUD, str(size), "100"], project)
            outcome = json.loads((project / "runs/1/attempt-1/outcome.json").read_text())
        megabytes = outcome["metrics"]["kilobytes"] / 1000
        show(f"supervisor's peak MB, printing {label}", [megabytes], 0, note=f"in {seconds:.1f} s")


@contextlib.contextmanager
def _project() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "project").mkdir()
        yield Path(scratch, "project")


def _timed(command: list[str], project: Path) -> float:
    env = {**os.environ, "RUNYARD_HOME": f"{project}/runs", "RUNYARD_QUEUE": f"{project.parent}/queue"}
    started = time.perf_counter()
    result = subprocess.run(command, cwd=project, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if result.returncode:
        sys.exit(f"{command[:6]} failed:\n{result.stderr.decode()[-3000:]}")
    return time.perf_counter() - started

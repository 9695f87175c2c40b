"""python -m bench.startup: a command's start among much data, beside its start in an empty project."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from bench.pairs import alternate, scratch_environment, show
from runyard.base.files import walk_files

_WEIGHT_FILES = 8


@click.command()
@click.option("--files", type=click.IntRange(1), default=50_000, show_default=True, help="Of data.")
@click.option("--megabytes", type=click.IntRange(16), default=2048, show_default=True, help="Of weights.")
@click.option("--pairs", type=click.IntRange(1), default=5, show_default=True)
def main(files: int, megabytes: int, pairs: int) -> None:
    """RUNYARD_ISOLATION chooses another means than the machine's best."""
    with tempfile.TemporaryDirectory() as scratch:
        empty, full = _project(Path(scratch, "a/empty")), _project(Path(scratch, "b/full"))
        for number in range(files):
            (folder := full / f"data/{number % 50}").mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.txt").write_text(str(number))
        for number in range(_WEIGHT_FILES):
            with (full / f"{number}.pt").open("wb") as file:
                file.truncate((megabytes << 20) // _WEIGHT_FILES)  # sparse, which a copy would not be
        os.sync()
        results = alternate(lambda: _start(full), lambda: _start(empty), pairs)
    print(f"A whole run of a one-line script; {files:,} data files and {megabytes:,} MB of ignored weights")
    for side, name in enumerate(("among the data", "in an empty project")):
        show(f"{name}, seconds", (pair[side][0] for pair in results))
        show(f"{name}, kB in the home", (pair[side][1] / 1000 for pair in results), 0)
    show("among the data / empty", (ours[0] / theirs[0] for ours, theirs in results))


def _project(folder: Path) -> Path:
    folder.mkdir(parents=True)
    (folder / ".gitignore").write_text("*.pt\n")
    # The job measures the home itself, since what is lent to it is gone afterwards.
    (folder / "measure.sh").write_text('du -skx "$RUNYARD_HOME"\n')
    return folder


def _start(project: Path) -> tuple[float, int]:
    """The seconds, and the most bytes that the home held, during the run or after it."""
    with tempfile.TemporaryDirectory() as scratch:
        env = scratch_environment(scratch) | {"RUNYARD_ISOLATION": os.environ.get("RUNYARD_ISOLATION", "")}
        command = [sys.executable, "-P", "-m", "runyard", "run", "--", "sh", "measure.sh"]
        started = time.perf_counter()
        during = subprocess.run(command, cwd=project, env=env, capture_output=True, check=True).stdout
        seconds = time.perf_counter() - started
        after = sum(path.lstat().st_size for path in walk_files(Path(env["RUNYARD_HOME"])))
        return seconds, max(1024 * int(during.split()[0]), after)


if __name__ == "__main__":
    main()

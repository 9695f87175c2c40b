"""python -m bench.attributes: what the checks of modes and times cost tar and cp under Landlock."""

import functools
import sys
import tempfile

import click

from bench.pairs import alternate, show, watch

_JOB = """
import os, subprocess, sys, time
os.mkdir("files")
for number in range(int(sys.argv[2])):
    with open(f"files/{number}", "w") as file:
        file.write("text")
os.mkdir("unpacked")
subprocess.run(["tar", "cf", "files.tar", "files"], check=True)
began = time.perf_counter()
subprocess.run(sys.argv[1].split(), check=True)
print("took", time.perf_counter() - began)
"""


@click.command()
@click.option("--files", type=click.IntRange(1), default=20_000, show_default=True)
@click.option("--pairs", type=click.IntRange(1), default=3, show_default=True)
def main(files: int, pairs: int) -> None:
    for command in ("tar xpf files.tar -C unpacked", "cp -a files copied"):
        sides = [functools.partial(_time, means, command, files) for means in ("landlock", "links")]
        results = alternate(sides[0], sides[1], pairs)
        print(f"{command}, with {files:,} files")
        show("under landlock, µs a file", (guarded / files * 1e6 for guarded, _ in results), 0)
        show("under links, µs a file", (plain / files * 1e6 for _, plain in results), 0)


def _time(means: str, command: str, files: int) -> float:
    job = [f"env.RUNYARD_ISOLATION={means}", "--", sys.executable, "-c", _JOB, command, str(files)]
    with tempfile.TemporaryDirectory() as scratch:
        output = watch([sys.executable, "-m", "runyard", "run", *job], scratch)[2]
    return float(output.partition("took ")[2].split()[0])


if __name__ == "__main__":
    main()

"""python -m bench.ssh: submitting and watching from the test laptop, over a slow link. Needs root."""

import compileall
import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from bench.pairs import alternate, show

# In front of the jump host's sshd. It holds each packet for half of the round trip, in each direction.
_RELAY = """
import asyncio, sys

async def carry(reader, writer):
    loop = asyncio.get_running_loop()
    while content := await reader.read(1 << 16):
        loop.call_later(float(sys.argv[1]) / 2, writer.write, content)
    loop.call_later(float(sys.argv[1]), writer.close)

async def serve(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", 22)
    await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer), return_exceptions=True)

async def main():
    await (await asyncio.start_server(serve, port=2222)).serve_forever()

asyncio.run(main())
"""
# Its partition starts nothing, so that running jobs do not take the processors from what is measured.
_TARGET = {"ssh": "big", "backend": "slurm", "partition": "closed", "time": "5m", "python": sys.executable}
_BARE = """rsync -a -e "ssh $0" --exclude runs ./ big:bare/ &&
ssh $0 big '. ./.profile; cd bare; sbatch -p closed --wrap "python train.py"'"""
_SHARING = "-oControlMaster=auto -oControlPath=~/bare-%C -oControlPersist=10m"
_INTERVAL = 2.0


class _Laptop:
    def __init__(self, cluster: Any, files: int) -> None:
        self._cluster, self._ssh = cluster, importlib.import_module("support.cluster_ssh")
        self._folder = self._ssh.laptop(cluster)
        self._project, self._calls = self._folder / "project", self._folder / "calls"
        for folder in (self._project, self._folder / "bin"):
            folder.mkdir()
        for number in range(files):
            (self._project / f"module_{number}.py").write_text(f"VALUE = {number}\n" * 400)
        (self._project / "runyard.yaml").write_text(json.dumps({"targets": {"big": _TARGET}}))
        with (self._folder / ".ssh/config").open("a") as config:
            config.write("Host jump\n    Port 2222\n    HostKeyAlias jump\n")
        counter = self._folder / "bin/ssh"
        counter.write_text(f'#!/bin/sh\necho "$*" >> {self._calls}\nexec /usr/bin/ssh "$@"\n')
        counter.chmod(0o755)
        self.edit()
        self._ssh.give(self._folder)

    def edit(self) -> None:
        (self._project / "train.py").write_text(f"print({time.time()})\n")

    def seconds(self, *words: str, code: int = 0) -> float:
        env = {"HOME": self._folder, "XDG_RUNTIME_DIR": self._folder}
        env["PATH"] = f"{self._folder}/bin:{os.environ['PATH']}"
        user = ["setpriv", f"--reuid={self._ssh.UID}", f"--regid={self._ssh.UID}", "--clear-groups"]
        command = [*user, "env", "-i", *(f"{name}={value}" for name, value in env.items()), *words]
        started = time.perf_counter()
        done = self._cluster.run("laptop", *command, cwd=self._project, check=False, input="")
        if done.returncode != code:
            sys.exit(f"{' '.join(words)[:200]} failed:\n{done.stderr}")
        return time.perf_counter() - started

    def runyard(self, *words: str, code: int = 0) -> float:
        return self.seconds(sys.executable, "-m", "runyard", *words, code=code)

    def submit(self) -> float:
        self.edit()
        return self.runyard("run", "--on", "big", "--detach", "--", "python", "train.py")

    def submit_bare(self, options: str) -> float:
        self.edit()
        return self.seconds("sh", "-c", _BARE, options)

    def sweep(self, trials: int) -> float:
        values = ",".join(map(str, range(trials)))
        return self.runyard("run", "--on", "big", "--detach", "--sweep", f"x={values}", "--", "echo", "{x}")

    def exchanges(self) -> int:
        return self._calls.read_text().count("bash -l -s")


@click.command()
@click.option("--pairs", type=click.IntRange(1), default=5, show_default=True)
@click.option("--files", type=click.IntRange(0), default=200, show_default=True, help="In the project.")
@click.option("--watched", type=click.IntRange(2), default=100, show_default=True)
@click.option("--trials", type=click.IntRange(2, 1000), default=1000, show_default=True)
@click.option("--delay", type=float, default=0.05, show_default=True, help="Of a round trip, in seconds.")
def main(pairs: int, files: int, watched: int, trials: int, delay: float) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    script = importlib.import_module("support.cluster")
    engines = [importlib.import_module(f"support.cluster_{name}") for name in ("ssh", "slurm")]
    if reason := script.obstacle(*(program for engine in engines for program in engine.PROGRAMS)):
        sys.exit(reason)
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)  # as an installed package is
    with tempfile.TemporaryDirectory(prefix="cluster") as folder:
        cluster = script.Cluster(folder)
        try:
            cluster.start("ssh", "slurm", max_array_size=1001)
            cluster.spawn("jump", [sys.executable, "-c", _RELAY, str(delay)])
            time.sleep(1)
            _report(_Laptop(cluster, files), pairs, watched, trials)
        finally:
            cluster.stop()


def _report(laptop: _Laptop, pairs: int, watched: int, trials: int) -> None:
    show("first submission, seconds", [laptop.submit()])
    for label, options in (("as ssh comes", ""), ("sharing a connection", _SHARING)):
        laptop.submit_bare(options)
        results = alternate(laptop.submit, lambda options=options: laptop.submit_bare(options), pairs)
        print(f"With one file edited, beside rsync and ssh sbatch {label}")
        show("runyard, seconds", (own for own, _ in results))
        show("rsync and ssh sbatch, seconds", (bare for _, bare in results))
        show("runyard / bare", (own / bare for own, bare in results))
    laptop.sweep(watched)
    before = laptop.exchanges()
    seconds = laptop.runyard("wait", "--timeout", str(5 * _INTERVAL), code=124)
    print(f"Watching over {watched} queued runs")
    show("exchanges an interval", [(laptop.exchanges() - before) / (seconds / _INTERVAL)])
    show(f"submitting {trials:,} trials, seconds", [laptop.sweep(trials)])


if __name__ == "__main__":
    main()

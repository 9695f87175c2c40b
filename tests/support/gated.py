"""Small programs for tests to launch, and ways to watch them."""

import json
from pathlib import Path

from support import wait_until

# Notes its start in a file outside the run, then waits until the test lets it go.
GATED = """
    import json, os, sys, time
    board, name = sys.argv[1], sys.argv[-1]
    with open(f"{board}/starts", "a") as file:
        seen = {key: os.environ.get(key) for key in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
        file.write(json.dumps({"name": name, "pid": os.getpid(), "supervisor": os.getppid(), **seen}) + "\\n")
    while not (os.path.exists(f"{board}/go") or os.path.exists(f"{board}/go-{name}")):
        time.sleep(0.02)
    with open(f"{board}/ends", "a") as file:
        file.write(name + "\\n")
"""


class Board:
    def __init__(self, runyard):
        self.path = Path(runyard.home.parent, "boards", "one")
        self.path.mkdir(parents=True)
        runyard.write("gated.py", GATED)

    def command(self, name):
        return ["python", "gated.py", str(self.path), "--name", name]

    def starts(self):
        return [json.loads(line) for line in self._lines("starts")]

    def ends(self):
        return self._lines("ends")

    def wait_for_starts(self, count):
        wait_until(lambda: len(self.starts()) >= count)
        return self.starts()

    def release(self, name=None):
        (self.path / ("go" if name is None else f"go-{name}")).touch()

    def _lines(self, name):
        path = self.path / name
        return path.read_text().splitlines() if path.exists() else []

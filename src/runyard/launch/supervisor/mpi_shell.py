"""`python -m runyard.launch.supervisor.mpi_shell HOST COMMAND...`: what mpirun calls in place of ssh.

The command is handed over in the run's folder and started by that node's supervisor. So it needs no login,
has the job's variables and mounts, and ends with the job.
"""

import contextlib
import math
import os
import stat
import sys
from collections.abc import Callable

from runyard.launch.job.process import RankProcess
from runyard.launch.nodes.shared_folder import read_fresh, wait_for
from runyard.store import records
from runyard.store.run import ATTEMPT_VARIABLE, Attempt

_NO_SUCH_HOST = 255  # as ssh exits


class RemoteCommands:
    """In the supervisor of a node other than 0."""

    def __init__(self, attempt: Attempt, node: int, start: Callable[[str], RankProcess]) -> None:
        self._attempt, self._node, self._start = attempt, node, start
        self._started: dict[str, RankProcess | None] = {}  # None once its end has been reported

    def poll(self) -> None:
        payload = self._attempt.node_path(0)
        for name in os.listdir(payload):
            if name.startswith(f"command-{self._node}-") and name not in self._started:
                self._started[name] = self._start(records.require(payload / name, str))
        for name, rank in self._started.items():
            if rank is not None and rank.process.poll() is not None:
                records.write(self._attempt.node_path(self._node) / name, [rank.exit_code])
                self._started[name] = None


def _run_on(host: str, command: str) -> int:
    # This has mpirun's own output. If that is a file, the job may read it, so its lines get no tags.
    if "RUNYARD_TAG_RANKS" in os.environ and not stat.S_ISREG(os.fstat(1).st_mode):
        command = f"export RUNYARD_TAG_RANKS=1; {command}"
    attempt = Attempt.at(os.environ[ATTEMPT_VARIABLE])
    with contextlib.suppress(ValueError):
        if node := os.environ["RUNYARD_NODES"].split(",").index(host):
            name = f"command-{node}-{os.urandom(6).hex()}.json"
            records.write(attempt.node_path(0) / name, command)
            codes = wait_for(lambda: read_fresh(attempt.node_path(node) / name, list[int]), math.inf)
            return (codes or [1])[0]
    print(f"runyard: {host} is not another node of this job; $RUNYARD_HOSTFILE lists them.", file=sys.stderr)
    return _NO_SUCH_HOST


if __name__ == "__main__":
    sys.exit(_run_on(sys.argv[1], " ".join(sys.argv[2:])))

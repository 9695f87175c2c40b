"""`python -m runyard.launch.supervisor ATTEMPT_FOLDER [GPUS]`: owns a run on one node, through retries."""

import argparse
import sys

from runyard.launch.nodes.rendezvous import Node
from runyard.launch.supervisor.attempts import supervise
from runyard.store.run import Attempt


def _main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("attempt", type=Attempt.at)
    parser.add_argument("gpus", nargs="?", type=str.split)
    parser.add_argument("--node", type=int, default=0)
    parser.add_argument("--hosts", type=lambda text: text.split(","), default=[])
    parser.add_argument("--allocation", default="")
    parser.add_argument("--no-time-limit", action="store_true")
    parser.add_argument("--cpus", type=int)
    given = parser.parse_args()
    node = Node(given.node, given.hosts, given.allocation, given.cpus)
    return supervise(given.attempt, given.gpus, node, enforces_time=not given.no_time_limit)


if __name__ == "__main__":
    sys.exit(_main())

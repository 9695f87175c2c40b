"""`python -m runyard.launch.trackers ATTEMPT NAME...`: follows until its input has a status, then reports."""

import os
import select
import sys

import msgspec

from runyard.launch.trackers.feed import follow
from runyard.store.run import Attempt

_POLL_SECONDS = 2.0


def _wait_for_end() -> str | None:
    if not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        return None
    return sys.stdin.read() or "lost"


with open(os.dup(1), "wb") as reply:
    os.dup2(2, 1)  # for whatever the trackers' own code prints
    reply.write(msgspec.json.encode(follow(Attempt.at(sys.argv[1]), sys.argv[2:], _wait_for_end)))

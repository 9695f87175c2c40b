"""What the watchdog of each node and the judge on node 0 tell each other."""

import signal

import msgspec

from runyard.launch.host.exits import Verdict
from runyard.store.records import RankState


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Go(_Message, frozen=True):
    """From node 0: the working folder is ready."""

    port: int
    first_step: int


class Quiet(_Message, frozen=True):
    seconds: float  # since any of the node's ranks advanced


class Exit(_Message, frozen=True):
    state: RankState
    verdict: Verdict
    last_lines: list[str]


class Stop(_Message, frozen=True):
    """To the judge a request, and from it an order."""

    verdict: Verdict
    number: int = signal.SIGTERM


class Hurry(_Message, frozen=True):
    """A rank has gone, so the others can no longer agree on a step at which to stop."""


class Inspect(_Message, frozen=True):
    links_only: bool


class Inspection(_Message, frozen=True):
    ranks: list[RankState]
    unreachable: dict[int, str]  # why each of these nodes could not be reached
    stalled: float  # how long the supervisor has been waiting for its own files


class Over(_Message, frozen=True):
    """Every rank has ended."""


class Lost(_Message, frozen=True):
    """Never sent: a link reports its own end."""

    is_silent: bool  # else it was closed


Message = Go | Quiet | Exit | Stop | Hurry | Inspect | Inspection | Over | Lost

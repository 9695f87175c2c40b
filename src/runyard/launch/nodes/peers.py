"""The supervisors of one attempt, as one of them sees the others. On one node there are none."""

import queue
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from runyard.launch.host.interfaces import LOOPBACK, Interface
from runyard.launch.nodes.messages import Go, Lost, Message
from runyard.launch.nodes.rendezvous import Node
from runyard.spec.job import Job
from runyard.store.run import Attempt

if TYPE_CHECKING:
    from runyard.launch.nodes.connections import Links

_PARTING_SECONDS = 60.0


class Peers:
    def __init__(self, node: Node, timeout: float) -> None:
        self.node, self.timeout = node, timeout
        self.inbox: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self.interfaces: Sequence[Interface] = (LOOPBACK,)
        self._links: Links | None = None

    def assemble(self, attempt: Attempt, job: Job, is_unwanted: Callable[[], bool]) -> None:
        """Check the nodes and connect them."""
        if self.node.count > 1:
            from runyard.launch.nodes.check import NodeCheck
            from runyard.launch.nodes.connections import Links

            self._links = Links(self.inbox, self.timeout)
            self.interfaces = NodeCheck(attempt, job, self.node, self._links, is_unwanted).run()

    def await_go(self) -> Go | None:
        """None if node 0 has given up."""
        while not isinstance(message := self.inbox.get()[1], Go | Lost):
            pass
        return message if isinstance(message, Go) else None

    def send(self, message: Message) -> None:
        """From node 0 to every other node, and from those to node 0."""
        if self._links is not None:
            self._links.send(message)

    def unreachable(self) -> dict[int, str]:
        return self._links.unreachable() if self._links else {}

    def await_parting(self) -> None:
        """On node 0: each other node closes its link once its processes are gone."""
        deadline = time.monotonic() + _PARTING_SECONDS
        while self._links is not None and self._links.peers and time.monotonic() < deadline:
            time.sleep(0.02)

    def close(self) -> None:
        if self._links is not None:
            self._links.close()

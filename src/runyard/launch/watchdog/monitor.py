"""The thread that watches a node's ranks and stops them.

It never touches the run's folder, so it goes on working while the supervisor waits for a file system.
"""

import math
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable

from msgspec.structs import replace

from runyard.launch.host.exits import Verdict
from runyard.launch.host.process_tree import ProcessTree
from runyard.launch.job.process import RankProcess
from runyard.launch.job.variables import COMMAND_GRACE_SECONDS, grace_of
from runyard.launch.nodes.messages import Hurry, Inspect, Inspection, Lost, Message, Over, Quiet, Stop
from runyard.launch.nodes.peers import Peers
from runyard.launch.nodes.rendezvous import Rendezvous
from runyard.launch.watchdog.judge import Judge
from runyard.launch.watchdog.stacks import inspect_ranks
from runyard.spec.job import Job
from runyard.store.records import Incident, RankState

RECIPE_GRACE_SECONDS = 600.0  # it saves at its next step boundary, and a step can be long

_TICK_SECONDS = 0.5
_SUSPENDED_SECONDS = 5.0
_SELF = -1  # in place of a node's number: an order from this node's own judge


class Watchdog(threading.Thread):
    def __init__(
        self,
        job: Job,
        rendezvous: Rendezvous,
        peers: Peers,
        tree: ProcessTree,
        ranks: list[RankProcess],
        wake: Callable[[], None],
        original_of: Callable[[str], str],
    ) -> None:
        super().__init__(daemon=True)
        self._original_of = original_of
        self._job, self._node, self._peers = job, rendezvous.node, peers
        self._tree, self._ranks, self._wake = tree, ranks, wake
        self._grace = grace_of(job) or (RECIPE_GRACE_SECONDS if job.recipe else COMMAND_GRACE_SECONDS)
        # The supervisor's own thread reads these,
        self.warnings: queue.SimpleQueue[Incident] = queue.SimpleQueue()
        self.stop: Verdict | None = None
        self.is_over = self.has_killed = False
        # and writes these.
        self.supervisor_seen = self.advanced = time.monotonic()
        self.judge = (
            Judge(job, rendezvous, self.advanced, self._order, self.warnings.put)
            if not self._node.rank
            else None
        )
        self._beats = 0
        self._kill_at = self._hurry_at = math.inf
        self._is_dismissed = False

    def report(self, message: Message) -> None:
        """Tell the judge, from any thread."""
        if self.judge is None:
            self._peers.send(message)
        else:
            self._peers.inbox.put((0, message))

    def kill(self) -> None:
        self.has_killed = True
        self._tree.send(signal.SIGKILL)

    def dismiss(self) -> None:
        self._is_dismissed = True
        self._peers.inbox.put((_SELF, Over()))
        self.join()

    def run(self) -> None:
        try:
            self._watch()
        except Exception as error:
            traceback.print_exc()
            self.judge = None
            self._give_up(Verdict("failed", f"its watchdog failed because of a bug in runyard: {error!r}"))

    def _watch(self) -> None:
        next_tick = time.monotonic()
        while not self._is_dismissed:
            try:
                sender, message = self._peers.inbox.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                pass
            else:
                if self.judge is not None and sender != _SELF:
                    self.judge.hear(sender, message, time.monotonic())
                else:
                    self._obey(message)
            if (now := time.monotonic()) >= next_tick:
                if now - next_tick > _SUSPENDED_SECONDS:  # and the job may have been too
                    self.advanced = self.supervisor_seen = now
                next_tick = now + _TICK_SECONDS
                self._tick(now)
            if self.judge is not None:
                self.judge.tick(now)

    def _order(self, message: Message) -> None:
        self._peers.inbox.put((_SELF, message))
        self._peers.send(message)

    def _obey(self, message: Message) -> None:
        match message:
            case Stop(verdict, number) if self.stop is None or number == signal.SIGKILL:
                self.stop, self._kill_at = verdict, time.monotonic() + self._grace
                self.kill() if number == signal.SIGKILL else self._tree.send(number)
            case Hurry() if self._job.recipe is not None:
                self._hurry_at = min(self._hurry_at, time.monotonic() + COMMAND_GRACE_SECONDS)
            case Inspect(links_only):
                threading.Thread(target=self._inspect, args=(links_only,), daemon=True).start()
            case Over():
                self.is_over = True
            case Lost() if not self.is_over:
                self._give_up(Verdict("failed", f"it lost {self._node.label(0)}", cause="node"))
        self._wake()

    def _give_up(self, verdict: Verdict) -> None:
        self.stop, self.is_over = verdict, True
        self.kill()
        self._wake()

    def _tick(self, now: float) -> None:
        pulses = [rank.pulse.read() for rank in self._ranks]
        if self._beats != (beats := sum(pulse.beats for pulse in pulses)):
            self._beats, self.advanced = beats, now
        if self._job.recipe is None or not beats:  # what a stuck recipe prints is no progress
            self.advanced = max([self.advanced, *(rank.printed_at for rank in self._ranks)])
        if self.judge is None:
            self.report(Quiet(now - self.advanced))
        else:
            self.judge.hear(0, Quiet(now - self.advanced), now)
        is_saving = any(
            pulse.phase == "save" and rank.exit_code is None
            for rank, pulse in zip(self._ranks, pulses, strict=True)
        )
        if not self.has_killed and (now >= self._kill_at or (now >= self._hurry_at and not is_saving)):
            self.kill()

    def _inspect(self, links_only: bool) -> None:
        stalled = time.monotonic() - self.supervisor_seen
        states = [] if links_only else self._states()
        self.report(Inspection(states, self._peers.unreachable(), stalled))

    def _states(self) -> list[RankState]:
        states = inspect_ranks(self._ranks, self._tree.members(), self._tree.folder, self._node.host)
        for frame in (frame for state in states for frame in state.stack):
            frame.file = self._original_of(frame.file)
        is_starting = self._job.recipe is not None
        unheard = {rank.number for rank in self._ranks if is_starting and not rank.pulse.read().beats}
        return [replace(state, phase="start") if state.rank in unheard else state for state in states]

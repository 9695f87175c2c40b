"""Decides which queued run starts next, by order, sweeps' `parallel` limits, and `needs`."""

import abc
import os
import time
from collections import deque
from dataclasses import dataclass, field

from runyard.launch.backend.cancel import (
    TARGET_REACHED,
    interrupt_unstarted,
    status_of_need,
    unmet_need_by,
    withdraw,
    withdraw_for_need,
)
from runyard.launch.backend.interface import Listener
from runyard.launch.host.signals import KILL_NOW, Signals
from runyard.launch.notices.announce import announce_end
from runyard.launch.notices.lost import expect_end
from runyard.store.launchers import HEARTBEAT_SECONDS, Launcher, beat
from runyard.store.records import Ending, RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.status import LIVE
from runyard.store.sweeps import Sweep


@dataclass
class Subqueue:
    """Attempts that start in order: the trials of one sweep, or a single run."""

    sweep: Sweep | None
    parallel: int | None = None
    queued: deque[tuple[Attempt, RunRecord]] = field(default_factory=deque)
    active: set[int] = field(default_factory=set)


class Queue(abc.ABC):
    """Works through one launcher's attempts, in rounds. A subclass finds room for each and starts it."""

    poll_seconds = 0.1

    def __init__(self, launcher: Launcher, attempts: list[Attempt], watched: list[Run]) -> None:
        """`watched` runs are another launcher's; they are waited for, and fill their sweep's places."""
        self._launcher = launcher
        self._subqueues: dict[str, Subqueue] = {}
        self._started: set[int] = set()
        self._watched = list(watched)
        self._listener = Listener()
        self._statuses: dict[int, str] = {}  # for one round, so that a thousand waiting subqueues cost little
        for attempt in attempts:
            record = attempt.run.record()
            self._subqueue_of(record).queued.append((attempt, record))
        for run in watched:
            self._subqueue_of(run.record()).active.add(run.id)
        for attempt, record in (one.queued[-1] for one in self._subqueues.values() if one.queued):
            if record.job.notify:
                expect_end(attempt.run)

    @abc.abstractmethod
    def _start(self, attempt: Attempt, record: RunRecord, subqueue: Subqueue) -> bool:
        """Start the subqueue's first attempt. False if there is no room yet."""

    @abc.abstractmethod
    def _finished(self) -> list[Run]:
        """The runs whose supervisors have ended since the last call."""

    @abc.abstractmethod
    def _send(self, number: int) -> None:
        """Signal every supervisor."""

    @abc.abstractmethod
    def _end_round(self) -> None:
        """Every subqueue has had its turn."""

    def _forget(self, attempt: Attempt) -> None:  # noqa: B027
        """The attempt no longer waits for room."""

    def run(self, listener: Listener) -> int | None:
        """Work until every run has ended. Returns the signal that cut it short, if one did."""
        self._listener = listener
        signals, told, next_beat = Signals(), 0, 0.0
        try:
            while (
                self._started
                or self._watched
                or any(subqueue.queued for subqueue in self._subqueues.values())
            ):
                if signals.received is not None and told <= signals.repeats:
                    self._interrupt(KILL_NOW if told else signals.received)
                    told += 1
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + HEARTBEAT_SECONDS
                    beat(self._launcher.path)
                self._statuses.clear()
                changed = self._collect()
                for subqueue in self._subqueues.values():
                    while subqueue.queued and signals.received is None and self._advance(subqueue):
                        changed = True
                self._end_round()
                listener.tick()
                if not changed:
                    signals.sleep(self.poll_seconds)
        finally:
            signals.restore()
            self._launcher.retire()
        return signals.received

    def _subqueue_of(self, record: RunRecord) -> Subqueue:
        sweep = Sweep(self._launcher.home, record.trial.sweep) if record.trial else None
        key = sweep.label if sweep else str(record.id)
        if key not in self._subqueues:
            self._subqueues[key] = Subqueue(
                sweep, rules.parallel if sweep and (rules := sweep.record_if_whole()) else None
            )
        return self._subqueues[key]

    def _collect(self) -> bool:
        ended = self._finished()
        self._started -= {run.id for run in ended}
        for run in ended:
            if self._status_of(run.id) == "lost":  # its supervisor was killed
                announce_end(run)
        others = [run for run in self._watched if self._status_of(run.id) not in LIVE]
        self._watched = [run for run in self._watched if run not in others]
        for run in ended + others:
            for subqueue in self._subqueues.values():
                subqueue.active.discard(run.id)
            self._listener.ended(run)
        return bool(ended or others)

    def _advance(self, subqueue: Subqueue) -> bool:
        """Start or end the subqueue's first attempt. False if it has to wait."""
        attempt, record = subqueue.queued[0]
        if not os.path.isdir(attempt.folder) or attempt.start() is not None:  # removed or cancelled
            return self._drop(subqueue)
        if subqueue.sweep is not None and subqueue.sweep.bars(attempt):
            return self._drop(subqueue, "stopped", TARGET_REACHED)
        if problem := unmet_need_by(self._status_of, record):
            withdraw_for_need(attempt, problem)
            return self._drop(subqueue)
        for name, numbers in record.needs.items():
            if any(self._status_of(number) in LIVE for number in numbers):
                self._listener.waiting(attempt.run, f"for {name}")
                return False
        if subqueue.parallel is not None and len(subqueue.active) >= subqueue.parallel:
            return False
        if not self._start(attempt, record, subqueue):
            return False
        self._started.add(attempt.run.id)
        subqueue.active.add(attempt.run.id)
        subqueue.queued.popleft()
        self._listener.started(attempt.run)
        return True

    def _status_of(self, number: int) -> str:
        if number not in self._statuses:
            self._statuses[number] = status_of_need(self._launcher.home, number)
        return self._statuses[number]

    def _drop(self, subqueue: Subqueue, status: Ending | None = None, reason: str = "") -> bool:
        attempt, _ = subqueue.queued.popleft()
        self._forget(attempt)
        if status is not None and os.path.isdir(attempt.folder):
            withdraw(attempt, status, reason)
        self._listener.ended(attempt.run)
        return True

    def _interrupt(self, number: int) -> None:
        if number != KILL_NOW:
            self._listener.stopping()
        self._send(number)
        self._watched.clear()
        for subqueue in self._subqueues.values():
            while subqueue.queued:
                attempt, _ = subqueue.queued[0]
                if os.path.isdir(attempt.folder):
                    interrupt_unstarted(attempt)
                self._drop(subqueue)

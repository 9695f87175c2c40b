"""`python -m runyard.launch.ray.driver HOME LAUNCHER`: a submission's queue, as a job on a Ray cluster."""

import logging
import os
import sys
from collections import Counter
from pathlib import Path

import ray

from runyard.base.console import notice
from runyard.base.units import count
from runyard.launch.backend.cancel import interrupt_unstarted, withdraw
from runyard.launch.backend.interface import Listener
from runyard.launch.backend.queue import Queue, Subqueue
from runyard.launch.backend.requeue import PATIENCE, conclude, requeue_run
from runyard.launch.ray.payload import KEY_VARIABLE, Payload, bundle_of, described, take, unseal
from runyard.launch.ray.placement_groups import Allocation, Reservations, Shape
from runyard.store.launchers import Launcher, say_waiting
from runyard.store.records import DamagedRecord, RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.status import may_go_on, release
from runyard.store.sweeps import BAYES_AT_ONCE


class RayQueue(Queue):
    poll_seconds = 0.25

    def __init__(self, launcher: Launcher, payload: Payload) -> None:
        attempts = [Attempt(Run(launcher.home / str(run)), number) for run, number in payload.attempts]
        super().__init__(launcher, attempts, [Run(launcher.home / str(run)) for run in payload.watched])
        self._payload = payload
        self._has_gpus = bool(ray.cluster_resources().get("GPU"))
        self._reservations = Reservations()
        self._allocations: list[Allocation] = []
        self._false_starts: Counter[int] = Counter()  # by run
        self._told: set[str] = set()  # the attempts whose reason for waiting is written
        self._is_stopping = False
        for subqueue in self._subqueues.values():
            if (
                subqueue.sweep is not None
                and subqueue.sweep.exists()
                and subqueue.sweep.record().method == "bayes"
            ):
                subqueue.parallel = subqueue.parallel or BAYES_AT_ONCE

    def _start(self, attempt: Attempt, record: RunRecord, subqueue: Subqueue) -> bool:
        bundle = bundle_of(record.job, self._payload.target, has_gpus=self._has_gpus)
        shape = Shape(record.job.resources.nodes, tuple(bundle.items()))
        places = (
            len(subqueue.queued) if subqueue.parallel is None else subqueue.parallel - len(subqueue.active)
        )
        if (group := self._reservations.take(shape, min(places, len(subqueue.queued)))) is not None:
            self._allocations.append(Allocation(attempt, shape, group, self._payload))
        elif attempt.folder not in self._told:
            self._told.add(attempt.folder)
            say_waiting(
                attempt, f"for Ray to find {count(shape.nodes, 'node')} with {described(bundle)} free"
            )
        return group is not None

    def _finished(self) -> list[Run]:
        finished = []
        for allocation in list(self._allocations):
            try:
                if not allocation.has_ended():
                    continue
            except (FileNotFoundError, DamagedRecord):  # the run has been removed
                pass
            except OSError:  # a file server that falters is asked again in the next round
                continue
            try:
                if (following := self._settle(allocation)) is not None:
                    record = following.run.record()
                    self._subqueue_of(record).queued.appendleft((following, record))
            except (OSError, DamagedRecord) as error:  # one run's fault must not end the others
                notice(f"run {allocation.attempt.run.id}: {error}")
            allocation.release()
            self._allocations.remove(allocation)
            finished.append(allocation.attempt.run)
        return finished

    def _settle(self, allocation: Allocation) -> Attempt | None:
        """Decide what the end of a run's supervisors means. Returns the attempt to place next, if any."""
        run = allocation.attempt.run
        attempt = run.latest()
        if attempt.request().launcher != self._launcher.token:  # someone has resumed it since
            return None
        if attempt.start() is None:
            self._false_starts[run.id] += 1
            if self._is_stopping:
                interrupt_unstarted(attempt)
            elif allocation.has_lost_a_node and self._false_starts[run.id] < PATIENCE:
                return attempt
            else:
                withdraw(attempt, "failed", allocation.fault or "its supervisor ended without starting it")
            return None
        outcome = attempt.outcome()
        if outcome is not None and not may_go_on(attempt, outcome):
            return None
        is_signalled = outcome is not None and outcome.status == "interrupted"
        said = [outcome.reason.rstrip(".") if outcome and not is_signalled else "", allocation.fault]
        if self._is_stopping:
            conclude(attempt, "interrupted", "by a stop of its Ray job")
        elif is_signalled and not allocation.has_lost_a_node:  # somebody signalled the job itself
            release(attempt)
        else:
            return requeue_run(run, "; ".join(filter(None, said)))
        return None

    def _send(self, number: int) -> None:
        self._is_stopping = True
        for allocation in self._allocations:
            allocation.send(number)

    def _end_round(self) -> None:
        self._reservations.end_round()


def main(home: Path, token: str) -> None:
    launcher = Launcher(home, token)
    try:
        payload = unseal(launcher, os.environ[KEY_VARIABLE])
    except FileNotFoundError:
        sys.exit(f"{os.uname().nodename} does not see this submission in {home}.")
    except DamagedRecord as error:
        sys.exit(str(error))
    # "auto" never starts a cluster.
    ray.init(address="auto", log_to_driver=False, logging_level=logging.WARNING)
    queue = RayQueue(launcher, payload)
    launcher.pass_to(os.getpid())  # first, since the submitter leaves as soon as the payload is gone
    if take(launcher):
        queue.run(Listener())
    launcher.retire()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

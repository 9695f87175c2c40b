"""`python -m runyard.launch.ray_driver HOME LAUNCHER`: a submission's queue, as a job on a Ray cluster."""

import logging
import os
import sys
from collections import Counter
from pathlib import Path

import ray

from runyard.base.console import notice
from runyard.base.units import count
from runyard.launch import ray_orders
from runyard.launch.continuing import PATIENCE, carry_on, conclude
from runyard.launch.control import withdraw
from runyard.launch.lanes import Lane, Listener, Queue
from runyard.launch.ray_allocation import Allocation, Reservations, Shape
from runyard.launch.ray_orders import Orders, bundle_of, described
from runyard.store.launchers import Launcher, say_waiting
from runyard.store.records import DamagedRecord, RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.status import may_go_on, release
from runyard.store.sweeps import BAYES_AT_ONCE


class RayQueue(Queue):
    poll_seconds = 0.25

    def __init__(self, launcher: Launcher, orders: Orders) -> None:
        attempts = [Attempt(Run(launcher.home / str(run)), number) for run, number in orders.attempts]
        super().__init__(launcher, attempts, [Run(launcher.home / str(run)) for run in orders.watched])
        self._orders = orders
        self._has_gpus = bool(ray.cluster_resources().get("GPU"))
        self._reservations = Reservations()
        self._allocations: list[Allocation] = []
        self._false_starts: Counter[int] = Counter()  # by run
        self._told: set[str] = set()  # the attempts whose reason for waiting is written
        self._is_stopping = False
        for lane in self._lanes.values():
            if lane.sweep is not None and lane.sweep.exists() and lane.sweep.record().method == "bayes":
                lane.parallel = lane.parallel or BAYES_AT_ONCE

    def _start(self, attempt: Attempt, record: RunRecord, lane: Lane) -> bool:
        bundle = bundle_of(record.job, self._orders.target, has_gpus=self._has_gpus)
        shape = Shape(record.job.resources.nodes, tuple(bundle.items()))
        places = len(lane.queued) if lane.parallel is None else lane.parallel - len(lane.active)
        if (group := self._reservations.take(shape, min(places, len(lane.queued)))) is not None:
            self._allocations.append(Allocation(attempt, shape, group, self._orders))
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
                    self._lane_of(record).queued.appendleft((following, record))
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
                withdraw(attempt, "interrupted", "before it started")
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
            return carry_on(run, "; ".join(filter(None, said)))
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
        orders = ray_orders.unseal(launcher, os.environ[ray_orders.KEY_VARIABLE])
    except FileNotFoundError:
        sys.exit(f"{os.uname().nodename} does not see this submission in {home}.")
    # "auto" never starts a cluster.
    ray.init(address="auto", log_to_driver=False, logging_level=logging.WARNING)
    queue = RayQueue(launcher, orders)
    launcher.pass_to(os.getpid())  # first, since the submitter leaves as soon as the orders are gone
    if ray_orders.take(launcher):
        queue.run(Listener())
    launcher.retire()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

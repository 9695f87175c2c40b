"""Rooms on a Ray cluster, and one run's supervisors in one of them."""

import os
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from runyard.base.files import file_stamp
from runyard.launch.ray import actor
from runyard.launch.ray.payload import Bundle, Payload, python_command
from runyard.store.launchers import HEARTBEAT_SECONDS
from runyard.store.run import Attempt

_ASKED_AHEAD = 16  # groups of one shape; enough for an autoscaler to see that more nodes are wanted
_LINGER_SECONDS = 30.0  # for the other nodes to end, once the first has
_SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS

ray.cloudpickle.register_pickle_by_value(actor)
_Runner: Any = ray.remote(actor.NodeRunner)


@dataclass(frozen=True)
class Shape:
    nodes: int
    resources: tuple[tuple[str, float], ...]  # of each

    @property
    def bundle(self) -> Bundle:
        return dict(self.resources)


class Reservations:
    """Placement groups that have been asked for. Any of the right shape will do, so none is held in vain."""

    def __init__(self) -> None:
        self._asked: dict[Shape, list[PlacementGroup]] = defaultdict(list)
        self._wanted: Counter[Shape] = Counter()  # in this round

    def take(self, shape: Shape, wanted: int) -> PlacementGroup | None:
        """A group that Ray has granted on all its nodes, or else a note of how many could be used."""
        if shape not in self._wanted:
            for group in self._asked[shape]:
                if ray.util.placement_group_table(group)["state"] == "CREATED":
                    self._asked[shape].remove(group)
                    return group
        self._wanted[shape] += wanted
        return None

    def end_round(self) -> None:
        """Ask for what was wanted, in the order in which it was, and give up the rest."""
        for shape in dict.fromkeys([*self._wanted, *self._asked]):
            groups, wanted = self._asked[shape], min(self._wanted[shape], _ASKED_AHEAD)
            while len(groups) > wanted:
                ray.util.remove_placement_group(groups.pop())
            while len(groups) < wanted:
                groups.append(ray.util.placement_group([shape.bundle] * shape.nodes, "STRICT_SPREAD"))
        self._wanted.clear()


class Allocation:
    def __init__(self, attempt: Attempt, shape: Shape, group: PlacementGroup, payload: Payload) -> None:
        self.attempt = attempt
        self.fault = ""  # what went wrong with a supervisor, or with its node
        self.has_lost_a_node = False
        self._group = group
        self._payload = payload
        self._give_up_at = float("inf")
        self._hosts: list[str] = []
        self._runners = [
            _Runner.options(
                max_concurrency=2,  # so that a signal can be sent while the supervisor runs
                num_cpus=0,  # the group holds the resources; an actor takes GPUs to learn which they are
                num_gpus=shape.bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, node),
            ).remote()
            for node in range(shape.nodes)
        ]
        self._places = [runner.place.remote() for runner in self._runners]
        self._supervisors: dict[int, ray.ObjectRef[str]] = {}  # those that have not ended, by node

    def has_ended(self) -> bool:
        if not self._hosts:
            return not self._begin()
        for node, supervisor in list(self._supervisors.items()):
            if _is_ready(supervisor):
                del self._supervisors[node]
                self._note_end(node, supervisor)
        if len(self._hosts) > 1 and self._is_broken():
            return True
        if self._supervisors and time.monotonic() < self._give_up_at:
            return False
        return not (self.has_lost_a_node and self._still_beats())

    def send(self, number: int) -> None:
        for runner in self._runners:
            runner.send.remote(number)
        if not self._hosts:
            self._give_up_at = 0.0

    def release(self) -> None:
        """Ray ends the group's actors with it."""
        ray.util.remove_placement_group(self._group)

    def _begin(self) -> bool:
        """Start the supervisors together, once every actor is up. False if that will never be."""
        if not self._give_up_at or not os.path.isdir(self.attempt.folder) or self.attempt.start() is not None:
            return False
        if not all(map(_is_ready, self._places)):
            return True
        try:
            places = ray.get(self._places)
        except RayError as error:
            self.has_lost_a_node, self.fault = True, f"Ray could not start on a node: {_gist(error)}"
            return False
        self._hosts = [host for host, _ in places]
        for node, (runner, (_, gpus)) in enumerate(zip(self._runners, places, strict=True)):
            words = [
                self.attempt.folder,
                " ".join(gpus),
                "--node",
                str(node),
                "--hosts",
                ",".join(self._hosts),
            ]
            words += ["--allocation", self._group.id.hex()]
            self._supervisors[node] = runner.supervise.remote(
                python_command(self._payload.target, "runyard.launch.supervisor", *words),
                self._payload.env,
                str(self.attempt.run.path.parent),
                f"{self.attempt.folder}/supervisor{f'-{node}' if node else ''}.txt",
            )
        return True

    def _note_end(self, node: int, supervisor: "ray.ObjectRef[str]") -> None:
        try:
            if said := ray.get(supervisor):
                self.fault = self.fault or f"on {self._hosts[node]}, {said}"
        except RayError as error:
            self.has_lost_a_node, self.fault = True, f"Ray lost it on {self._hosts[node]}: {_gist(error)}"
        if node == 0:
            self._give_up_at = time.monotonic() + _LINGER_SECONDS

    def _is_broken(self) -> bool:
        """Whether node 0 has recorded a lost node or link, which Ray may take minutes more to notice."""
        outcome = self.attempt.run.latest().outcome()
        return outcome is not None and outcome.cause in ("node", "link")

    def _still_beats(self) -> bool:
        """A supervisor can outlive its actor. It is then saving, and must not be run beside."""
        attempt = self.attempt.run.latest()
        signs = (attempt.heartbeat_path, attempt.path / "start.json")
        age = time.time() - max(file_stamp(path)[1] for path in signs) / 1e9
        return attempt.outcome() is None and age < _SILENCE_SECONDS


def _is_ready(result: "ray.ObjectRef[Any]") -> bool:
    return bool(ray.wait([result], timeout=0)[0])


def _gist(error: RayError) -> str:
    """Ray's report of a death starts with a general line and the actor's ids."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line[0].isspace()]
    sentence = " ".join(lines[1:2] or lines).partition(". ")[0]
    return re.sub(r" [0-9a-f]{32,}\b", "", sentence)[:300].rstrip(".")

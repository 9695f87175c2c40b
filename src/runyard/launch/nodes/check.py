"""Before a job starts on several nodes: they meet in the run's folder, and each connects to every other."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runyard.base.errors import RunyardError
from runyard.base.files import claim_file
from runyard.base.units import format_duration
from runyard.launch.host.interfaces import Interface, interfaces
from runyard.launch.host.machine import this_machine
from runyard.launch.host.python_env import describe_environment
from runyard.launch.nodes.connections import Door, Links, probe
from runyard.launch.nodes.network import CheckFailed, Hello, Reach, candidates, choose, compare_versions
from runyard.launch.nodes.rendezvous import Node
from runyard.launch.nodes.shared_folder import read_fresh, wait_for
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.template import env_of
from runyard.store import records
from runyard.store.records import Incident
from runyard.store.run import Attempt

_COMPARED = ("torch", "nvidia-nccl-cu12", "nvidia-nccl-cu13", "horovod", "deepspeed", "jax")
R = TypeVar("R")


class NodeCheck:
    def __init__(
        self, attempt: Attempt, job: Job, node: Node, links: Links, is_unwanted: Callable[[], bool]
    ) -> None:
        self._attempt, self._job, self._node, self._links = attempt, job, node, links
        self._is_unwanted = is_unwanted

    def run(self) -> list[Interface]:
        """Every node comes to the same choice, or the same failure."""
        node, links = self._node, self._links
        folder = self._attempt.node_path(node.rank)
        folder.mkdir(exist_ok=True)
        if not claim_file(folder / "hello.json", records.encode(self._hello())):
            raise RunyardError(f"another supervisor is already running as {node.label(node.rank)}.")
        hellos = self._gather("hello.json", Hello, self._absent)
        compare_versions(node, hellos)
        records.write(folder / "reach.json", self._reach(hellos))
        chosen = choose(node, hellos, self._gather("reach.json", Reach, self._dropped_out))
        links.doors = {
            rank: Door(chosen[rank].address, hello.port, hello.token)
            for rank, hello in enumerate(hellos)
            if rank != node.rank
        }
        if node.rank:
            links.join(node.rank)
        elif not self._wait(lambda: len(links.peers) == node.count - 1):
            raise CheckFailed(self._dropped_out(min(links.doors.keys() - set(links.peers))))
        return chosen

    def _hello(self) -> Hello:
        env = {**os.environ, **env_of(self._job)}
        uses_gpus = self._job.resources.gpus != 0 and this_machine().gpus
        variables = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if uses_gpus else ("GLOO_SOCKET_IFNAME",)
        found = describe_environment(self._job, Secrets())
        versions = {name: found.packages[name] for name in _COMPARED if name in found.packages}
        versions["Python"] = ".".join(found.python.split(".")[:2])
        is_contained = self._job.image is not None and self._attempt.request().target.container
        return Hello(
            network=_network_identity(),
            port=self._links.port,
            token=self._links.token,
            interfaces=interfaces(),
            forced={name: env[name] for name in variables if env.get(name)},
            versions={"runyard": found.runyard, **({} if is_contained else versions)},
        )

    def _reach(self, hellos: list[Hello]) -> Reach:
        """Tries only the addresses of the job's own nodes, and goes through a router only if need be."""
        reach: Reach = {rank: {} for rank in range(len(hellos)) if rank != self._node.rank}
        doubtful = list(reach)
        for routed in (False, True):
            offered = candidates(hellos, routed=routed)
            doors = [
                (rank, Door(one.address, hellos[rank].port, hellos[rank].token))
                for rank in doubtful
                for one in offered[rank]
            ]
            errors = probe([door for _, door in doors], self._links.timeout / 5)
            for (rank, door), error in zip(doors, errors, strict=True):
                reach[rank][door.address] = error
            doubtful = [
                rank
                for rank, seen in reach.items()
                if all(seen.values()) or any(seen.get(one.address) for one in hellos[rank].required())
            ]
        return reach

    def _gather(self, name: str, kind: type[R], failure: Callable[[int], Incident]) -> list[R]:
        found: dict[int, R] = {}
        ranks = range(self._node.count)

        def is_complete() -> bool:
            for rank in ranks:
                if rank not in found:
                    if (record := read_fresh(self._attempt.node_path(rank) / name, kind)) is None:
                        return False
                    found[rank] = record
            return True

        if not self._wait(is_complete):
            raise CheckFailed(failure(len(found)))
        return [found[rank] for rank in ranks]

    def _wait(self, condition: Callable[[], bool]) -> bool:
        def is_met() -> bool:
            if self._is_unwanted():
                raise RunyardError("the attempt was ended while its nodes were being checked.")
            return condition()

        return bool(wait_for(is_met, self._links.timeout))

    def _absent(self, rank: int) -> Incident:
        before, now = Attempt(self._attempt.run, self._attempt.number - 1).start(), self._attempt.start()
        if before and now and before.supervisor == now.supervisor:  # a retry, so it did share the home
            return self._dropped_out(rank)
        host, home = self._node.host_of(rank), self._attempt.run.path.parent
        return Incident(
            kind="home",
            summary=f"{self._node.label(rank)} did not appear in the run's folder within "
            f"{format_duration(self._links.timeout)}: it does not share {home}, or did not start",
            remedy=f"Set RUNYARD_HOME to a folder that {host} and the others mount at the same path. "
            "If they are only slow to start, raise RUNYARD_NODE_TIMEOUT.",
            hosts=[host],
        )

    def _dropped_out(self, rank: int) -> Incident:
        host = self._node.host_of(rank)
        return Incident(
            kind="node",
            summary=f"{self._node.label(rank)} was lost while the nodes were being checked",
            remedy=f"Check {host}, then resume the run.",
            hosts=[host],
        )


def _network_identity() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    return os.uname().nodename

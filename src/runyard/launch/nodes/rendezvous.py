"""Where a supervisor stands among a job's nodes, and the variables by which its ranks find the others."""

import math
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from runyard.launch.host.interfaces import Interface
from runyard.spec.job import Job
from runyard.store.run import Attempt


@dataclass(frozen=True)
class Node:
    """What a backend tells a supervisor."""

    rank: int = 0
    hosts: Sequence[str] = ()  # the scheduler's names for all of the job's nodes, in order
    allocation: str = ""  # the same on all of them, and new each time that they are started
    cpus: int | None = None  # the run's on each, where the scheduler says

    @property
    def count(self) -> int:
        return max(1, len(self.hosts))

    @property
    def host(self) -> str:
        return self.host_of(self.rank)

    def host_of(self, rank: int) -> str:
        return self.hosts[rank] if self.hosts else os.uname().nodename

    def label(self, rank: int) -> str:
        return f"node {rank} ({self.host_of(rank)})"

    def ranks(self, job: Job, node: int | None = None) -> range:
        """Those that runyard starts on that node, by default this one."""
        node = self.rank if node is None else node
        each = job.resources.local_ranks
        return range(0) if job.resources.launcher and node else range(node * each, (node + 1) * each)


@dataclass(frozen=True)
class Rendezvous:
    node: Node
    port: int
    interfaces: Sequence[Interface]  # of each node
    timeout: float  # for a node's silence

    @property
    def leader(self) -> str:
        return self.interfaces[0].address

    def defaults(self, job: Job, attempt: Attempt) -> dict[str, str]:
        """What the job's own `env` may override."""
        if not is_distributed(job) or job.resources.launcher == "srun":
            return {}
        name = self.interfaces[self.node.rank].name
        network = {
            "GLOO_SOCKET_IFNAME": name,
            "TP_SOCKET_IFNAME": name,
            "NCCL_SOCKET_IFNAME": f"={name}",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        }
        if job.resources.launcher and len({interface.name for interface in self.interfaces}) > 1:
            network = {}  # mpirun may pass them to a node whose interface has another name
        if self.node.count > 1:  # the check has tried what the submitter or the target set
            network = {name: os.environ.get(name) or value for name, value in network.items()}
        meeting = {"MASTER_ADDR": self.leader, "MASTER_PORT": str(self.port), "RUNYARD_LEADER": self.leader}
        return network | meeting | (self._for_mpi(attempt) if job.resources.launcher else {})

    def identity(self, job: Job, attempt: Attempt, rank: int) -> dict[str, str]:
        """The variables that torchrun gives a worker."""
        if not is_distributed(job) or job.resources.launcher:
            return {}
        each, request = job.resources.local_ranks, attempt.request()
        values = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), each * self.node.count),
            **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), self.node.rank),
            "LOCAL_RANK": rank % each,
            "LOCAL_WORLD_SIZE": each,
            "GROUP_WORLD_SIZE": self.node.count,
            "ROLE_NAME": "default",
            "TORCHELASTIC_RESTART_COUNT": request.retries_used,
            "TORCHELASTIC_MAX_RESTARTS": job.retries,
            "TORCHELASTIC_RUN_ID": attempt.run.id,
            "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 serves it, with the job's own torch
        }
        return {name: str(value) for name, value in values.items()}

    def host_file(self, job: Job) -> str:
        slots = job.resources.processes or math.ceil(job.resources.gpus or 1)
        nodes_at = Counter(interface.address for interface in self.interfaces)
        return "".join(f"{address} slots={slots * nodes}\n" for address, nodes in nodes_at.items())

    def _for_mpi(self, attempt: Attempt) -> dict[str, str]:
        networks = ",".join(dict.fromkeys(interface.network for interface in self.interfaces))
        return {
            "RUNYARD_HOSTFILE": str(attempt.hostfile_path),
            "OMPI_MCA_orte_default_hostfile": str(attempt.hostfile_path),
            "RUNYARD_NODES": ",".join(interface.address for interface in self.interfaces),
            "OMPI_MCA_plm": "rsh",
            "OMPI_MCA_plm_rsh_agent": f"{sys.executable} -P -m runyard.launch.supervisor.mpi_shell",
            "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
            "OMPI_MCA_orte_leave_session_attached": "1",
            "OMPI_MCA_ras": "^slurm",  # the host file has addresses, which Slurm's list of names would reject
            "OMPI_MCA_btl_tcp_if_include": networks,
            "OMPI_MCA_btl_tcp_port_min_v4": "0",  # not from 1024, but in the range that the check has tried
            "OMPI_MCA_oob_tcp_if_include": networks,
        }


def is_distributed(job: Job) -> bool:
    wanted = job.resources
    return wanted.processes is not None or wanted.nodes > 1 or wanted.launcher is not None


def reserve_port(address: str, job: Job) -> tuple[socket.socket, int]:
    """A free port, and a socket that keeps other jobs from being given it until rank 0 listens there."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address, 0))
    port = holder.getsockname()[1]
    # Sharing it takes Linux, and a server that sets the same option, as torch's does.
    if sys.platform != "linux" or (job.recipe is None and job.resources.local_ranks == 1):
        holder.close()
    return holder, port

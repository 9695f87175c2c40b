"""The faults that a log can show, each with its remedy. `symptoms.py` holds their wordings."""

from collections.abc import Iterable
from dataclasses import dataclass

from runyard.diagnose.findings import Finding, finding


@dataclass(frozen=True)
class Cause:
    text: str
    remedy: str
    may_echo: bool = False  # healthy ranks report this too, after another has failed

    def found(self, evidence: Iterable[object], detail: str = "") -> Finding:
        joint = ". " if detail[:1].isupper() else ": " if detail else ""
        return finding(f"{self.text}{joint}{detail}", evidence, self.remedy)


SSH = Cause(
    "SSH asked for a host key or a password, or was refused, so the remote ranks never started",
    "Set up key-based login and add each host's key (ssh-keyscan) before the launch. With BatchMode=yes "
    "in ~/.ssh/config, ssh fails instead of asking; `ssh -o BatchMode=yes HOST true` tests it.",
)
OPENIB = Cause(
    "Open MPI's InfiniBand transport (openib) is at fault",
    "Add `-mca pml ob1 -mca btl ^openib` to mpirun; NCCL still uses InfiniBand. Open MPI 3.1.3 has a hang "
    "of its own: use 3.1.2, or 4.0.0 or later.",
)
_FOR_MPIRUN = "For mpirun, pass `-mca btl_tcp_if_include eth0` or `-mca btl_tcp_if_exclude lo,docker0`."
UNROUTED = Cause(
    "An interface is in use that is up, but probably not routed between the hosts",
    "Name the interface that joins the hosts, as in NCCL_SOCKET_IFNAME=eth0, or exclude the others: "
    "NCCL_SOCKET_IFNAME=^lo,docker0 (keep `lo` in the list, since setting it replaces the default order). "
    f"{_FOR_MPIRUN}",
)
DOCKER_BRIDGE = Cause(
    "A connection to an address of Docker's bridge (172.17.x.x) failed, which is not routed between hosts",
    "Name the interface that joins the hosts in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, and start "
    f"containers with --network=host. {_FOR_MPIRUN}",
    may_echo=True,
)
OWN_ADDRESS = Cause(
    "A rank probably connected to its own host, at an address that every host has (docker0 or loopback)",
    f"Use only the interface that joins the hosts. {_FOR_MPIRUN}",
)
NO_TRANSPORT = Cause(
    "Open MPI found no transport between two ranks",
    "Check that `-mca btl` includes self and tcp, and that btl_tcp_if_include names an interface that every "
    "host has (`ip -brief address`).",
    may_echo=True,
)
LOOPBACK = Cause(
    "The ranks gave each other addresses that another host cannot reach (loopback, or a different network)",
    "On each host, name the interface that joins them, in GLOO_SOCKET_IFNAME for Gloo and "
    "NCCL_SOCKET_IFNAME for NCCL, and give a master address that every host can reach. Check that "
    "/etc/hosts does not map the host's own name to 127.x.",
)
NO_INTERFACE = Cause(
    "The interface filter matches no interface",
    "Correct NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME or btl_tcp_if_include. `ip -brief address` lists the "
    "names, which may differ from host to host.",
)
FIREWALL = Cause(
    "A connection between ranks could not be made, as when a firewall blocks it",
    "NCCL, Gloo and mpirun listen on ephemeral ports, and Open MPI's ranks from btl_tcp_port_min_v4 (1024) "
    "up, so opening the master port is not enough. Allow all TCP between the hosts, or narrow "
    "net.ipv4.ip_local_port_range and open that range. If the address is on the wrong network, set "
    "NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME or btl_tcp_if_include.",
    may_echo=True,
)
MASTER = Cause(
    "The master could not be reached, or a rank never started",
    "Check that MASTER_ADDR and MASTER_PORT are the same on every host and reachable from it, and that the "
    "world size equals the number of ranks started. Then read the missing rank's own log.",
    may_echo=True,
)
PORT_TAKEN = Cause(
    "The master's port is already in use",
    "Choose another MASTER_PORT, or end the earlier job that holds it; `ss -ltnp` names the process.",
)
RDMA = Cause(
    "InfiniBand or RoCE traffic does not arrive: the wrong RDMA adapter, port or GID",
    "Confirm it with NCCL_IB_DISABLE=1, which is slower. Then name a connected adapter in NCCL_IB_HCA, as "
    "in =mlx5_0:1 (without `=`, mlx5_1 also matches mlx5_10), and check it with ibstat and ib_write_bw. "
    "NCCL_IB_GID_INDEX is only for RoCE before NCCL 2.21.",
    may_echo=True,
)
ENVIRONMENT = Cause(
    "The environment differs between the hosts",
    "mpirun forwards only the variables named with -x: pass -x PATH -x LD_LIBRARY_PATH and -x for each "
    "NCCL_ variable (for orted or prted itself, --prefix). Compare `env` and `ibstat` on the hosts.",
)
VERSIONS = Cause(
    "The ranks run different versions of NCCL",
    "Install the same build of NCCL, and of the framework that bundles it, on every host.",
)
WORLD_SIZE = Cause(
    "The ranks disagree on the world size, or two have the same rank",
    "Start every rank with the same world size and a rank of its own: compare WORLD_SIZE and RANK, or "
    "--nnodes, --nproc-per-node and --node-rank, across the hosts.",
)
_EVEN_OUT = (
    "Give every rank the same number of batches, and run evaluation, saving and skipped steps on all ranks "
    "or agree on them with a collective; or use a join (DistributedDataParallel.join, hvd.join)."
)
UNEVEN = Cause(
    "Uneven collectives: some ranks waited in a collective that others never entered",
    f"The culprit is usually the rank that does not report the timeout: read its log and its stack "
    f"(py-spy dump). {_EVEN_OUT} A link that died gives the same timeout, on every rank. Horovod only "
    "warns, unless HOROVOD_STALL_SHUTDOWN_TIME_SECONDS is set.",
    may_echo=True,
)
MISMATCH = Cause(
    "Uneven collectives: the ranks called different collectives, or passed tensors of different sizes",
    f"{_EVEN_OUT} TORCH_DISTRIBUTED_DEBUG=DETAIL names the call that differs.",
)
PEER_DIED = Cause(
    "A peer died or finished early, and the other ranks lost their connections to it",
    "These messages come from the survivors. Find the earliest error in any rank's log; if there is none, "
    "check that all ranks take the same number of steps, and look for the out-of-memory killer in `dmesg` on "
    "the peer's host.",
    may_echo=True,
)
DUPLICATE_GPU = Cause(
    "Two ranks use the same GPU",
    "Select the device by local rank, torch.cuda.set_device(int(os.environ['LOCAL_RANK'])), before the "
    "first collective, and start no more ranks on a host than it has GPUs.",
)
SHARED_MEMORY = Cause(
    "Shared memory (/dev/shm) is too small, as it is by default in a container",
    "Start the container with --shm-size=1g or more (or --ipc=host) and --ulimit memlock=-1.",
)
LOCKED_MEMORY = Cause(
    "Memory could not be registered for RDMA: the limit on locked memory is too low",
    "Raise it: `ulimit -l unlimited` on every host, or --ulimit memlock=-1 --shm-size=1g for a container.",
)
PCI = Cause(
    "PCI access control (ACS) or the IOMMU blocks direct transfers to the GPUs",
    "Confirm it with NCCL_P2P_DISABLE=1 NCCL_NET_GDR_LEVEL=0. Then turn ACS off, or boot with iommu=pt.",
)
GPU_MEMORY = Cause(
    "Out of memory on the GPU",
    "Lower the batch size on each GPU and accumulate gradients, use bf16 or activation checkpointing, or "
    "shard the model. `nvidia-smi` shows whether another process holds memory.",
)
HOST_MEMORY = Cause(
    "Out of memory",
    "Ask for more memory, or use less: a smaller batch, fewer data-loader workers, or streamed data.",
)
DISK_FULL = Cause(
    "The disk is full, or a quota or a limit on file size was reached",
    "Free space or raise the limit (`df -h`, `quota`, `ulimit -f`), and keep fewer checkpoints.",
)
NAN = Cause(
    "Training diverged: the loss became NaN or infinite",
    "Lower the learning rate or lengthen its warm-up, clip the gradients, and prefer bf16 to fp16. If it "
    "always happens at the same step, look at that step's data.",
)
TIME_LIMIT = Cause("The time limit was reached", "Ask for more time, or continue from a checkpoint.")
NODE_LOST = Cause(
    "A node failed or was taken away",
    "Continue from a checkpoint. If the same node fails again, exclude it and tell the cluster's owners.",
)
DAEMON_LOST = Cause("mpirun lost another node, or its daemon there was killed", NODE_LOST.remedy)
KILLED = Cause(
    "A process was killed by SIGKILL",
    "Most often the system ran out of memory: `dmesg` on that host says so. Ask for more memory, or use "
    "less. Otherwise a person or a scheduler killed it.",
)
CRASHED = Cause(
    "A process crashed in native code",
    "PYTHONFAULTHANDLER=1 prints the Python stack of a crash. Check that compiled extensions match the "
    "installed PyTorch and CUDA. SIGBUS often means that /dev/shm is full, and SIGILL an older CPU.",
)
RANK_EXITED = Cause(
    "The launcher stopped the job because one of its processes failed",
    "Read that process's own output, just before the launcher's report.",
    may_echo=True,
)

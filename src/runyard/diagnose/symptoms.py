"""How NCCL, Gloo, PyTorch, Horovod, Open MPI, Slurm and the system word each fault.

tests/diagnose/real_logs holds the output of real faults. The other wordings were checked against the sources.
"""

import re
from dataclasses import dataclass

from runyard.diagnose import causes
from runyard.diagnose.causes import Cause


@dataclass(frozen=True)
class Symptom:
    cause: Cause
    words: str  # that the line holds
    pattern: str = ""  # that it must match as well
    more: int = 0  # lines after it that belong to the message
    # A job can get past some. It has, if this many lines of training follow; 0 is never.
    passes_after: int = 0
    only_in_setup: bool = False  # harmless once the ranks have connected
    follows_an_exit: bool = False  # Open MPI says this too when a rank has exited
    is_everyday: bool = False  # any program that a job calls can print it, such as git or rsync

    def shows_in(self, text: str) -> bool:
        return self.words in text and re.search(self.pattern, text) is not None


def _in_setup(cause: Cause, words: str, pattern: str = "") -> Symptom:
    return Symptom(cause, words, pattern, passes_after=1, only_in_setup=True)


_LOOPBACK_PEER = r"(?:remote=|connect )\[(?:127\.[\d.]+|::1)\]"
_MPI_CONNECT = r"connect\(\) to {}\S+ failed"
_NAN_LOSS = (
    r"(?i)^(?!.*(?:best|min|lowest)[ _]\w{0,12} ?loss)"  # which starts at infinity
    r".*loss\w*['\"]?(?: is|\s*[=:])?\s*(?:tensor\()?[-+]?(?:nan|inf)\b"
)
_RANKS_PEER = r"by remote peer|by peer \[|(?:gloo|NCCL|c10d|Dist\w+Error|RuntimeError).*by peer"
_SIGNAL = r"(?:exited on signal |exitcode\s*: -|terminated with signal )"

# The first that fits a line counts, so the particular comes before the general.
SYMPTOMS = [
    _in_setup(causes.SSH, "The authenticity of host"),
    _in_setup(causes.SSH, "'s password:"),
    _in_setup(causes.SSH, "Enter passphrase for key"),
    Symptom(causes.SSH, "Host key verification failed", passes_after=1, is_everyday=True),
    Symptom(causes.SSH, "Permission denied (publickey", r"^(?!.*\bgit@)", passes_after=1, is_everyday=True),
    Symptom(causes.SSH, "ssh not successful for host", more=1),
    Symptom(causes.SSH, "could not connect to some hosts via ssh"),
    _in_setup(causes.OPENIB, "default subnet GID prefix"),
    Symptom(causes.OPENIB, "The InfiniBand retry count between two MPI processes"),
    Symptom(causes.OPENIB, "RETRY EXCEEDED ERROR"),
    Symptom(causes.UNROUTED, "received unexpected process identifier", passes_after=1),
    Symptom(causes.UNROUTED, "Unable to find a set of common task-to-task"),
    Symptom(causes.UNROUTED, "Horovod was unable to connect to"),
    Symptom(
        causes.OWN_ADDRESS, "Open MPI accepted a TCP connection from what appears", more=2, passes_after=3
    ),
    Symptom(causes.DOCKER_BRIDGE, "connect() to ", _MPI_CONNECT.format(r"172\.17\."), follows_an_exit=True),
    Symptom(causes.DOCKER_BRIDGE, "connectFullMesh failed", r"remote=\[172\.17\."),
    Symptom(causes.NO_TRANSPORT, "MPI processes are unable to reach each other", more=9),
    _in_setup(causes.LOOPBACK, "Unable to resolve hostname to a (local) address"),
    Symptom(causes.FIREWALL, "connectFullMesh failed", r"remote=\[(?!127\.|::1|fe80)"),
    Symptom(causes.PEER_DIED, "connectFullMesh failed", "Connection (?:closed|reset) by peer"),
    Symptom(causes.LOOPBACK, "connectFullMesh failed"),
    Symptom(causes.LOOPBACK, "gloo/transport", _LOOPBACK_PEER, passes_after=1),
    Symptom(causes.LOOPBACK, "ss1.ss_family == ss2.ss_family"),
    Symptom(causes.NO_INTERFACE, "no socket interface found"),
    Symptom(causes.NO_INTERFACE, "NET/Socket : no interface found"),
    Symptom(causes.NO_INTERFACE, "Unable to find address for"),
    Symptom(causes.NO_INTERFACE, "An invalid value was given for btl_tcp_if_", more=5, passes_after=3),
    _in_setup(causes.FIREWALL, ", retrying", r"(?:Call to connect|connect to \S+) returned"),
    Symptom(causes.FIREWALL, "Connect to ", r"Connect to \S+ failed :"),
    Symptom(causes.FIREWALL, "Call to connect ", "WARN Call to connect (?:timeout|failed)"),
    Symptom(causes.FIREWALL, "Connect: exceeded "),
    Symptom(causes.FIREWALL, "exceeded error retry count"),
    Symptom(causes.FIREWALL, "connect() to ", _MPI_CONNECT.format(""), follows_an_exit=True),
    Symptom(causes.FIREWALL, "A process or daemon was unable to complete a TCP connection", more=3),
    Symptom(causes.MASTER, "The client socket has ", r"has (?:timed out|failed to connect to any)"),
    Symptom(causes.MASTER, "clients joined"),
    Symptom(causes.MASTER, "Timed out initializing process group"),
    Symptom(causes.MASTER, "Error: Socket Timeout"),
    Symptom(causes.MASTER, "wait timeout after", r"after \d+ms, keys"),
    Symptom(causes.MASTER, "RendezvousTimeoutError"),
    Symptom(causes.PORT_TAKEN, "failed to listen on any local network address", passes_after=1),
    Symptom(causes.PCI, "this error occurs when ACS is enabled"),
    Symptom(causes.PCI, "IO_PAGE_FAULT", passes_after=1),
    Symptom(causes.RDMA, "Got completion ", r"Got completion (?:from peer .*)?with (?:error|status)"),
    Symptom(causes.RDMA, "Call to ibv_modify_qp failed", r"^(?!.*retrying)"),
    Symptom(
        causes.ENVIRONMENT,
        "rted: ",
        r"\b[op]rted: (?:command not found|not found|No such file|error while loading)",
    ),
    Symptom(causes.VERSIONS, "Mismatched NCCL version detected"),
    Symptom(causes.WORLD_SIZE, "Bootstrap Root : ", "mismatch in|already checked in"),
    Symptom(causes.MISMATCH, "message truncated", r"(?i)receiving \d+ bytes|MPI"),
    Symptom(causes.MISMATCH, "collective mismatch", r"mismatch (?:error|around|in your code)"),
    Symptom(causes.MISMATCH, "op.preamble.length <= op.nbytes"),
    Symptom(causes.MISMATCH, "Detected mismatch between collectives"),
    Symptom(causes.MISMATCH, ": One rank ", "Mismatched "),
    Symptom(causes.UNEVEN, "subset of ranks", passes_after=1),
    Symptom(causes.UNEVEN, "issing ranks:", r"(?:Missing|\[missing) ranks:", passes_after=1),
    Symptom(causes.UNEVEN, "Watchdog caught collective operation timeout"),
    Symptom(causes.UNEVEN, "operation to complete", r"Timed out waiting \d+ms for"),
    Symptom(causes.UNEVEN, "failed to pass monitoredBarrier"),
    Symptom(causes.PEER_DIED, "Connection closed by ", _RANKS_PEER, passes_after=3),
    Symptom(causes.PEER_DIED, "Connection reset by peer", r"gloo|NCCL|c10d|btl_tcp|Dist\w+Error"),
    Symptom(causes.PEER_DIED, "remote process exited or there was a network error"),
    Symptom(causes.PEER_DIED, "Did the remote server shutdown or crash", passes_after=3),
    Symptom(causes.PEER_DIED, "Horovod has been shut down"),
    Symptom(causes.PEER_DIED, "peer process has unexpectedly disconnected", follows_an_exit=True),
    Symptom(causes.DUPLICATE_GPU, "Duplicate GPU detected"),
    Symptom(causes.DUPLICATE_GPU, "Multiple Ranks are using the same GPU"),
    Symptom(causes.SHARED_MEMORY, "failed to extend /dev/shm"),
    Symptom(causes.SHARED_MEMORY, " shared memory", r"Error while creating|(?:insufficient|out of) shared"),
    Symptom(causes.SHARED_MEMORY, "No space left on device", r"/dev/shm|</torch_|posix_fallocate"),
    Symptom(causes.LOCKED_MEMORY, "Call to ibv_reg_mr", "failed"),
    Symptom(causes.GPU_MEMORY, "out of memory", r"(?i)cuda|hip|mps|gpu", passes_after=3),
    Symptom(causes.GPU_MEMORY, "OOM when allocating tensor", passes_after=3),
    Symptom(causes.GPU_MEMORY, "CUBLAS_STATUS_ALLOC_FAILED"),
    Symptom(causes.HOST_MEMORY, "MemoryError", r"MemoryError(?::|$)", passes_after=3),
    Symptom(causes.HOST_MEMORY, "t allocate memory", r"^(?!.*(?:ibv_|TLS))", passes_after=3),
    Symptom(causes.HOST_MEMORY, "std::bad_alloc"),
    Symptom(causes.HOST_MEMORY, "Out of memory: Kill"),
    Symptom(causes.HOST_MEMORY, "kill event", r"oom[-_]kill event"),
    Symptom(causes.DISK_FULL, "No space left on device", passes_after=3),
    Symptom(causes.DISK_FULL, "Disk quota exceeded", passes_after=3),
    Symptom(
        causes.DISK_FULL, "File too large", r"(?:Errno|os error) 27|: File too large\s*$", passes_after=3
    ),
    *(Symptom(causes.NAN, word, _NAN_LOSS, passes_after=3) for word in ("nan", "NaN", " inf", "=inf")),
    Symptom(causes.TIME_LIMIT, "DUE TO ", "DUE TO TIME LIMIT"),
    Symptom(causes.NODE_LOST, "DUE TO ", "DUE TO (?:NODE FAILURE|PREEMPTION)"),
    Symptom(causes.DAEMON_LOST, "has lost communication with a remote daemon", more=3),
    *(
        Symptom(cause, words, pattern)
        for words in (" signal ", "exitcode")
        for cause, pattern in (
            (causes.KILLED, rf"{_SIGNAL}(?:9|SIGKILL)\b|killed by signal: Killed"),
            (causes.CRASHED, rf"{_SIGNAL}(?:4|7|8|11|SIG(?:ILL|BUS|FPE|SEGV))\b"),
        )
    ),
    Symptom(causes.KILLED, "killed by signal: Killed"),
    Symptom(
        causes.CRASHED, "Segmentation fault", r"(?:^|: +\d+ )Segmentation", is_everyday=True
    ),  # a shell's
    Symptom(causes.CRASHED, "Segmentation fault"),
    Symptom(causes.RANK_EXITED, "Root Cause (first observed failure)", more=5),
    Symptom(causes.RANK_EXITED, "detected that one or more processes exited with non-zero", more=4),
    Symptom(causes.RANK_EXITED, "MPI_ABORT was invoked on rank", more=1),
    Symptom(causes.RANK_EXITED, "noticed that process rank"),
    Symptom(causes.RANK_EXITED, "was unable to reliably start one or more daemons"),
]
WORDS = {symptom.words for symptom in SYMPTOMS}


def symptom_in(text: str) -> Symptom | None:
    return next((symptom for symptom in SYMPTOMS if symptom.shows_in(text)), None)

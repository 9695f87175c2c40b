"""Causes faults on two hosts of a new test cluster, without runyard, and keeps what the programs print.

    PYTHONPATH=tests python tests/diagnose/record_logs.py [--horovod PYTHON] [PATTERN...]

It needs root. The logs go to real_logs/, with only their folders' names changed.
"""

import argparse
import contextlib
import fnmatch
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support import faulty_ranks, wait_until
from support.cluster import NODES, Cluster

SECONDS = 60  # after which a job is taken to hang
_SSH = "ssh -F none -i key -o IdentitiesOnly=yes -o UserKnownHostsFile={} -o GlobalKnownHostsFile=none"
_DOCKER = "ip link add docker0 type bridge; ip address add 172.17.0.{}/16 dev docker0; ip link set docker0 up"


def mpirun(options="", job="mpi none", known="known"):
    command = f"mpirun -H node1,node2 --bind-to none -mca plm_rsh_agent '{_SSH.format(known)}' {options}"
    return [f"{command} $PYTHON -u train.py {job}"]


def gloo(fault="none", variables="", ranks=(0, 1)):
    meeting = f"MASTER_ADDR={Cluster.address('node1')} MASTER_PORT=29500 WORLD_SIZE=2 {variables}"
    return [f"{meeting} RANK={rank} $PYTHON -u train.py gloo {fault}" for rank in ranks]


def firewall(rule):
    chain = f"chain input {{ type filter hook input priority 0; ip saddr != 127.0.0.1 {rule}; }}"
    return f"nft 'table inet wall {{ {chain}; }}'"


_HOROVOD = "--tag-output -x HOROVOD_STALL_CHECK_TIME_SECONDS=5"
_OPENS = "tcp flags == syn tcp dport"
# The command on each host, and what is done first on both. $N is the host's number.
CASES = {
    "mpi-healthy": (mpirun(), ""),
    "mpi-host-key-prompt": ([f'script -qec "{mpirun(known="unknown")[0]}" /dev/null < input'], ""),
    "mpi-host-key-refused": (mpirun(known="unknown"), ""),
    "mpi-login-refused": (mpirun(), "mount --bind /dev/null key.pub"),
    "mpi-no-orted": (mpirun("-mca orte_launch_agent /opt/openmpi/bin/orted"), ""),
    "mpi-same-docker-address": (mpirun(), _DOCKER.format(1)),
    "mpi-unrouted-docker": (mpirun(), _DOCKER.format("$N")),
    "mpi-only-docker": (mpirun("-mca btl_tcp_if_include docker0"), _DOCKER.format("$N")),
    "mpi-only-loopback": (mpirun("-mca btl_tcp_if_include lo"), ""),
    "mpi-no-such-interface": (mpirun("-mca btl_tcp_if_include eth9"), ""),
    "mpi-no-such-network": (mpirun("-mca btl_tcp_if_include 10.9.0.0/24"), ""),
    "mpi-only-ssh-open": (mpirun(), firewall(f"{_OPENS} != 22 drop")),
    "mpi-low-ports-blocked": (mpirun(), firewall(f"{_OPENS} 1024-2047 drop")),
    **{f"mpi-{fault}": (mpirun(job=f"mpi {fault}"), "") for fault in ("exit", "kill", "size")},
    "gloo-own-name-is-loopback": (
        gloo(),
        'echo "127.0.1.1 node$N" > hosts$N; mount --bind hosts$N /etc/hosts',
    ),
    "gloo-only-docker": (gloo(variables="GLOO_SOCKET_IFNAME=docker0"), _DOCKER.format("$N")),
    "gloo-no-such-interface": (gloo(variables="GLOO_SOCKET_IFNAME=eth9"), ""),
    "gloo-only-master-port-open": (gloo(), firewall(f"{_OPENS} != 29500 drop")),
    "gloo-master-port-blocked": (gloo(), firewall(f"{_OPENS} 29500 drop")),
    "gloo-missing-rank": (gloo(ranks=[0]), ""),
    **{f"gloo-{fault}": (gloo(fault), "") for fault in ("sleep", "kill", "size")},
    **{
        f"horovod-{fault}": (mpirun(_HOROVOD, f"horovod {fault}"), "")
        for fault in ("sleep", "raise", "leave", "size")
    },
}


def record(case, commands, change, python):
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        cluster = Cluster(folder).start()
        stack.callback(cluster.stop)
        shutil.copy(faulty_ranks.__file__, folder / "train.py")
        _serve_ssh(cluster, folder)
        for number, node in enumerate(NODES, 1):  # a connection then times out in seconds, not minutes
            script = f"echo 1 > /proc/sys/net/ipv4/tcp_syn_retries; N={number}; {change}"
            cluster.run(node, "sh", "-ec", script, cwd=folder)
        env = {"PYTHON": python, "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        started = [
            cluster.spawn(node, ["sh", "-c", f"exec 3<> input; {command}"], env)
            for node, command in zip(NODES, commands, strict=False)
        ]
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in started:
                process.wait(SECONDS)
        for node in NODES[: len(commands)]:
            text = (folder / f"{node}-sh.log").read_text().replace(name, "/project")
            text = re.sub(r"/[\w./-]*/(?=site-packages/|horovod/common/|lib/lib|bin/python)", "/env/", text)
            (Path(__file__).with_name("real_logs") / f"{case}.{node}.txt").write_text(text)


def _serve_ssh(cluster, folder):
    subprocess.run("ssh-keygen -q -t ed25519 -N '' -f key; mkfifo input", shell=True, cwd=folder, check=True)
    (folder / "known").write_text(f"node2 {(folder / 'key.pub').read_text()}")
    options = [
        f"HostKey={folder}/key",
        f"AuthorizedKeysFile={folder}/key.pub",
        "PidFile=none",
        "StrictModes=no",
    ]
    options += ["PasswordAuthentication=no", "KbdInteractiveAuthentication=no"]
    cluster.run("node2", "sh", "-c", "mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd")
    cluster.spawn("node2", [shutil.which("sshd"), "-De", "-f/dev/null", *(f"-o{one}" for one in options)])
    wait_until(lambda: "listening" in (folder / "node2-sshd.log").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--horovod", help="a Python that has Horovod, with the mpirun of its build beside it")
    parser.add_argument("patterns", nargs="*", default=["*"])
    arguments = parser.parse_args()
    for case, (commands, change) in CASES.items():
        python = arguments.horovod if case.startswith("horovod") else sys.executable
        python = faulty_ranks.MPI_PYTHON if case.startswith("mpi") else python
        if python and any(fnmatch.fnmatch(case, pattern) for pattern in arguments.patterns):
            print(case, flush=True)
            if case.startswith("horovod"):
                commands = [f"{Path(python).parent}/{command}" for command in commands]
            record(case, commands, change, python)

"""Slurm on the test cluster: the controller on the login host, and two nodes with made-up GPUs."""

import os

from support import wait_until
from support.cluster import NODES

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "nft")

_CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its old credential has expired, which by default takes two minutes.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=120
MaxArraySize={max_array_size}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node[1-2] CPUs=4 RealMemory=4000 Gres=gpu:fake:2 Features=test
PartitionName=main Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
PartitionName=cpus-by-gpu Nodes=ALL DefCpuPerGPU=2
PartitionName=closed Nodes=ALL State=DOWN
"""


def start(cluster, max_array_size=10):
    folder = cluster.folder / "slurm"
    for name in ("state", *NODES):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, max_array_size=max_array_size))
    (folder / "plugstack.conf").touch()
    (folder / "gres.conf").write_text(
        "".join(f"Name=gpu Type=fake File=/dev/{device}\n" for device in ("null", "zero"))
    )
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    places = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
    cluster.spawn("login", ["munged", "--foreground", "--force", *places])
    wait_until((folder / "munge.socket").exists)
    cluster.spawn("login", ["slurmctld", "-D", "-c"], _variables(cluster))
    wait_until(lambda: "UP" in _ask(cluster, "scontrol", "ping"))
    boot(cluster, *NODES)
    return _variables(cluster)


def boot(cluster, *nodes):
    """Start nodes' daemons, as at first or after `cluster.kill`, and wait until they can take jobs."""
    for node in nodes:
        cluster.spawn(node, ["slurmd", "-D", "-b"], _variables(cluster))
    wait_until(lambda: _are_up(cluster, nodes), interval=0.1)


def _are_up(cluster, nodes):
    states = _ask(cluster, "sinfo", "--noheader", "--format=%T", f"--nodes={','.join(nodes)}").split()
    return states and set(states) <= {"idle", "mixed", "allocated"}


def _ask(cluster, *words):
    return cluster.run("login", *words, env=_variables(cluster), check=False).stdout


def _variables(cluster):
    return {"SLURM_CONF": str(cluster.folder / "slurm" / "slurm.conf")}

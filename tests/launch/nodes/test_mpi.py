"""A real MPI program, under the job's own mpirun, on two hosts with networks of their own."""

import shutil
import subprocess
from pathlib import Path

import pytest
from launch.ranked import Nodes, stretched

from runyard.diagnose import causes, diagnose_run
from runyard.store.metrics import history

from support import faulty_ranks
from support.cluster import NODES
from support.cluster_fixtures import require

pytestmark = pytest.mark.slow

MPIRUN = "mpirun --allow-run-as-root --bind-to none -mca mpi_yield_when_idle 1"
# However long the ranks take to start, the job's only silence comes after this line.
CHATTER = "until grep -q 'rank1.*step {}' $RUNYARD_ATTEMPT/log.txt; do echo; sleep 0.2; done &"


@pytest.fixture
def run(runyard, cluster):
    require("mpirun", "nft")
    if subprocess.run([faulty_ranks.MPI_PYTHON, "-c", "import mpi4py"]).returncode:
        require("python3-mpi4py")
    shutil.copy(faulty_ranks.__file__, runyard.project / "train.py")

    def run(command, hangs_at=None, **env):
        keys = {"hang_timeout": float(stretched(2))} if hangs_at else {}
        command = f"{CHATTER.format(hangs_at)} {command}" if hangs_at else command
        env["RUNYARD_GRACE"] = "1"
        nodes = Nodes(runyard, command, cluster.command, resources={"launcher": "none"}, env=env, **keys)
        assert nodes.start().wait() == [0, 0]
        return nodes.attempt

    return run


@pytest.fixture
def awkward_network(cluster):
    """Left alone, Open MPI hangs on Docker's bridge, and on a firewall that opens only ephemeral ports."""
    script = """
        ip link add docker0 type bridge; ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up
        nft 'table inet wall { chain low { type filter hook input priority 0; tcp dport 1024-2047 drop; }; }'
    """
    for node in NODES:
        cluster.run(node, "sh", "-ec", script)
    yield
    for node in NODES:
        cluster.run(node, "sh", "-ec", "ip link delete docker0; nft delete table inet wall")


def train(fault, options=""):
    return f"{MPIRUN} {options} {faulty_ranks.MPI_PYTHON} train.py mpi {fault}"


def first_cause(attempt):
    return diagnose_run(attempt.run).findings[0].cause


@pytest.mark.parametrize("options", ["", "--tag-output"])
def test_it_runs_and_only_rank_zero_counts(run, awkward_network, options):
    attempt = run(train("none", options))
    log = attempt.log_path.read_text()
    assert attempt.outcome().status == "done", log
    assert (",1]<stdout>:sum 3.0\n" if options else "[rank1]: sum 3.0\n") in log
    assert [row["loss"] for row in history(attempt.run)] == [round(1 / step, 3) for step in range(1, 9)]


def test_runyard_log_counts_rank_zero_and_output_that_the_job_reads_gets_no_tags(run, runyard):
    runyard.write("own.py", "import os; print('rank', os.environ['OMPI_COMM_WORLD_RANK'])")
    logs = "import os, runyard; runyard.log(own=int(os.environ['OMPI_COMM_WORLD_RANK']))"
    everywhere = f"{MPIRUN} --oversubscribe --map-by node -np 3"
    attempt = run(
        f"""{everywhere} python own.py > saved.txt
        {everywhere} sh -c 'x=$(python own.py 2>&1); echo "$x"' | cat > piped.txt
        {MPIRUN} python -c "{logs}" """
    )
    for name in ("saved.txt", "piped.txt"):
        text = (runyard.project / name).read_text()
        assert "[" not in text and text.count("rank") == 3
    assert [row["own"] for row in history(attempt.run)] == [0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "An exception on rank 1: ValueError: a bad batch"),  # mpi4py alone would hang
        ("kill", f"{causes.KILLED.text}: rank 1 on 10.77.0.12"),
    ],
)
def test_the_rank_that_fails_ends_the_job_and_is_named(run, fault, cause):
    assert first_cause(run(train(fault))) == cause


@pytest.mark.parametrize(("fault", "waits_in"), [("sleep", ""), ("leave", "MPI_Finalize")])
def test_the_rank_that_the_other_waits_for_is_named(run, fault, waits_in):
    incident = run(train(fault), hangs_at=5).incident()
    assert (incident.kind, incident.suspects, incident.hosts) == ("hang", [1], ["node2"])
    assert [state.collective for state in incident.ranks] == ["MPI_Allreduce", waits_in]


def test_a_wrong_interface_is_no_ranks_fault(run):
    attempt = run(train("none"), hangs_at=1, OMPI_MCA_btl_tcp_if_include="lo")
    assert "every rank waits in MPI_Allreduce" in attempt.incident().summary
    assert attempt.incident().suspects == []
    # Open MPI's own messages vary from run to run, so these are put in their place.
    refused = (Path(__file__).parents[2] / "diagnose/real_logs/mpi-only-docker.node1.txt").read_text()
    stopped = "ORTE has lost communication with a remote daemon.\n[node1:7] Signal: Segmentation fault (11)\n"
    attempt.log_path.write_text(refused + stopped)
    first, hang = diagnose_run(attempt.run).findings
    assert (first.cause, hang.cause[:7]) == (causes.DOCKER_BRIDGE.text, "A hang.")


def test_horovods_warnings_come_too_seldom_to_pass_for_progress(runyard):
    command = ["--", "printenv", "HOROVOD_STALL_CHECK_TIME_SECONDS"]
    assert int(runyard("run", "hang_timeout=600", *command).stdout) > 5 * 600

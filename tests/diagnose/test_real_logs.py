"""What Open MPI 4.1, Horovod 0.28 and PyTorch's Gloo printed when record_logs.py caused each fault."""

from pathlib import Path

import pytest

from runyard.diagnose import causes, diagnose_logs

FOLDER = Path(__file__).with_name("real_logs")
FAULTS = {
    "gloo-kill": causes.PEER_DIED.text,
    "gloo-master-port-blocked": causes.MASTER.text,
    "gloo-missing-rank": causes.MASTER.text,
    "gloo-no-such-interface": causes.NO_INTERFACE.text,
    "gloo-only-docker": causes.DOCKER_BRIDGE.text,
    "gloo-only-master-port-open": causes.FIREWALL.text,
    "gloo-own-name-is-loopback": causes.LOOPBACK.text,
    "gloo-size": causes.MISMATCH.text,
    "gloo-sleep": f"{causes.UNEVEN.text}. The timeout came on rank 0",
    "horovod-leave": causes.PEER_DIED.text,
    "horovod-raise": "An exception on rank 1: ValueError: a bad batch",
    "horovod-size": causes.MISMATCH.text,
    "horovod-sleep": f"{causes.UNEVEN.text}. They waited for rank 1",
    "mpi-exit": f"{causes.RANK_EXITED.text}: rank 1, with exit code 3",
    "mpi-host-key-refused": causes.SSH.text,
    "mpi-kill": f"{causes.KILLED.text}: rank 1 on node2",
    "mpi-login-refused": causes.SSH.text,
    "mpi-low-ports-blocked": causes.FIREWALL.text,
    "mpi-no-orted": causes.ENVIRONMENT.text,
    "mpi-no-such-interface": causes.NO_INTERFACE.text,
    "mpi-only-docker": causes.DOCKER_BRIDGE.text,
    "mpi-only-loopback": causes.OWN_ADDRESS.text,
    "mpi-only-ssh-open": causes.FIREWALL.text,
    "mpi-same-docker-address": causes.OWN_ADDRESS.text,
    "mpi-size": causes.MISMATCH.text,
    "mpi-unrouted-docker": causes.DOCKER_BRIDGE.text,
}


def diagnose(case):
    paths = sorted(FOLDER.glob(f"{case}.node?.txt"))
    assert paths
    return diagnose_logs(paths)


@pytest.mark.parametrize("case", FAULTS)
def test_the_true_cause_is_the_one_finding(case):
    (found,) = diagnose(case).findings
    assert found.cause.startswith(FAULTS[case])


@pytest.mark.parametrize("case", ["mpi-healthy", "mpi-no-such-network"])
def test_a_job_that_finished_draws_no_alarm(case):
    assert diagnose(case).findings == []


def test_a_launch_that_prints_nothing_points_to_ssh():
    assert "SSH prompt" in diagnose("mpi-host-key-prompt").notes[0]

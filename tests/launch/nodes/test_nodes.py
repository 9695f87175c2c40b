"""A supervisor for each node: on loopback, and on hosts with networks of their own."""

import shutil
import signal

import pytest
from launch.ranked import REDUCING, Nodes, chattering, stretched, wait_for_output

from runyard.launch.host.interfaces import LOOPBACK, Interface, selected_by
from runyard.launch.nodes.network import CheckFailed, Hello, candidates, choose, compare_versions
from runyard.launch.nodes.rendezvous import Node
from runyard.store.run import Attempt

from support import wait_until

WAITS = "echo ready; exec sleep 600"


def short_timeout():
    return {"RUNYARD_NODE_TIMEOUT": str(stretched(10))}


def running(nodes):
    wait_for_output(nodes.attempt, 0, "ready")
    wait_for_output(nodes.attempt, 1, "ready")
    return nodes


@pytest.mark.slow
def test_node_zero_retries_for_all_and_a_second_submission_does_nothing(runyard):
    command = """
        echo $RANK $LOCAL_RANK $GROUP_RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT
        [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit; [ $RANK = 3 ] && exit 9; sleep 600
    """
    nodes = Nodes(runyard, command, resources={"processes": 2}, retries=1)
    assert nodes.start().wait() == [0, 0]
    first, second = nodes.attempt.run.attempts()
    assert (first.outcome().reason, first.incident().hosts) == ("rank 3 on node2: exit code 9", ["node2"])
    assert second.outcome().status == "done"
    words = [path.read_text().splitlines()[-1].split() for path in second.rank_logs().values()]
    assert [" ".join(line[:4]) for line in words] == ["0 0 0 4", "1 1 0 4", "2 0 1 4", "3 1 1 4"]
    assert len({line[4] for line in words}) == 1
    assert nodes.start(allocation="b").wait() == [0, 0]
    assert len(nodes.attempt.run.attempts()) == 2


def test_a_signal_to_one_node_stops_all_without_a_retry(runyard):
    nodes = running(Nodes(runyard, WAITS, retries=1).start())
    nodes.supervisors[1].terminate()
    assert nodes.wait() == [0, 0]
    assert (nodes.attempt.outcome().status, nodes.attempt.is_newest()) == ("interrupted", True)


@pytest.mark.slow
def test_a_killed_node_is_noticed_and_left_to_the_backend(runyard):
    nodes = running(Nodes(runyard, WAITS, retries=1).start())
    nodes.supervisors[1].kill()
    assert nodes.wait() == [0, -signal.SIGKILL]
    assert (nodes.attempt.outcome().cause, nodes.attempt.incident().hosts) == ("node", ["node2"])
    assert nodes.attempt.is_newest()


@pytest.mark.slow
def test_a_node_that_goes_between_attempts_is_lost_and_the_home_is_not_blamed(runyard):
    nodes = Nodes(
        runyard, "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && sleep 600; exit 1", env=short_timeout(), retries=1
    )
    second = Attempt(nodes.start().attempt.run, 2)
    wait_until(second.start, interval=0.001)
    nodes.supervisors[1].kill()
    nodes.wait()
    assert (second.outcome().cause, second.incident().hosts) == ("node", ["node2"])


@pytest.mark.slow
def test_a_silent_node_is_not_taken_for_a_cut_link_and_the_others_end_without_node_zero(runyard):
    frozen, headless = (running(Nodes(runyard, WAITS, env=short_timeout()).start()) for _ in range(2))
    frozen.supervisors[1].send_signal(signal.SIGSTOP)
    headless.supervisors[0].kill()
    assert wait_until(frozen.attempt.outcome).cause == "node"
    frozen.supervisors[1].send_signal(signal.SIGCONT)
    assert frozen.wait() == [0, 0]
    assert headless.wait() == [-signal.SIGKILL, 1] and "lost node 0" in headless.errors[1]


@pytest.mark.slow
def test_a_cut_link_is_named_and_no_rank_is(runyard, cluster, tmp_path):
    runyard.write("train.py", REDUCING)
    command = chattering("python train.py forever", tmp_path)
    nodes = Nodes(runyard, command, cluster.command, env=short_timeout(), hang_timeout=4.0).start()
    wait_for_output(nodes.attempt, 1, "step 5")
    with cluster.cut("node1", "node2"):
        assert nodes.wait() == [0, 0]
    assert "listens on 10.77.0.11\n" in nodes.attempt.log_path.read_text()
    incident = nodes.attempt.incident()
    assert (incident.kind, incident.suspects, incident.hosts) == ("link", [], ["node1", "node2"])
    assert "eth0 (10.77.0.12)" in runyard.json("why", "1")["findings"][0]["cause"]


@pytest.mark.slow
def test_a_cut_between_two_other_nodes_is_found_in_mid_run_and_by_the_check(runyard, cluster):
    def job():
        return Nodes(runyard, WAITS, cluster.command, cluster.hosts, env=short_timeout()).start()

    under_way = running(job())
    with cluster.cut("node1", "node2"):
        for nodes, word in ((job(), "blocked"), (under_way, "cut")):
            assert nodes.wait() == [0, 0, 0]
            incident = nodes.attempt.incident()
            assert (incident.kind, sorted(incident.hosts)) == ("link", ["node1", "node2"])
            assert word in incident.summary


def test_a_forced_wrong_interface_is_named_before_the_job_starts(runyard, cluster):
    nodes = Nodes(runyard, WAITS, cluster.command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert nodes.start().wait() == [0, 0]
    incident = nodes.attempt.incident()
    assert "GLOO_SOCKET_IFNAME=lo selects lo (127.0.0.1)" in incident.summary and "eth0" in incident.remedy
    assert (incident.kind, nodes.attempt.outcome().exit_code) == ("interface", None)


@pytest.mark.slow
def test_a_home_that_is_not_shared_is_named_with_the_host(runyard, cluster):
    nodes = Nodes(runyard, WAITS, cluster.command, env=short_timeout())
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', runyard.home]
    assert nodes.start(0).start(1, before=hidden).wait() == [0, 1]
    incident = nodes.attempt.incident()
    assert (incident.kind, incident.hosts) == ("home", ["node2"]) and "RUNYARD_HOME" in incident.remedy
    assert "does not share the home" in nodes.errors[1]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_the_jobs_own_mpirun_reaches_every_node_without_ssh(runyard, cluster):
    command = "mpirun --allow-run-as-root sh -c 'echo $OMPI_COMM_WORLD_RANK $(hostname) $SEEN'"
    resources = {"launcher": "none", "processes": 2}
    nodes = Nodes(runyard, command, cluster.command, resources=resources, env={"SEEN": "x"})
    assert nodes.start().wait() == [0, 0]
    assert nodes.attempt.hostfile_path.read_text() == "10.77.0.11 slots=2\n10.77.0.12 slots=2\n"
    lines = sorted(nodes.attempt.log_path.read_text().splitlines())
    assert lines == ["0 node1 x", "1 node1 x", "2 node2 x", "3 node2 x"]


def hello(number, *more, forced=None, torch="2.13.0"):
    own = [
        LOOPBACK,
        Interface("docker0", "172.17.0.1", "172.17.0.0/16"),
        Interface("flannel.1", f"10.244.{number}.0", f"10.244.{number}.0/32"),
        Interface("eth1", f"10.0.0.{number + 1}", "10.0.0.0/24", 1000),
        Interface("eth10", f"10.1.0.{number + 1}", "10.1.0.0/24", 25000),
        *more,
    ]
    versions = {"torch": torch}
    return Hello(
        network=str(number), port=1, token="", interfaces=own, forced=forced or {}, versions=versions
    )


def chosen(hellos, dead=()):
    offered = candidates(hellos, routed=True)
    seen = [{one.address: "timed out" * (one.name in dead) for one in own} for own in offered]
    return [one.name for one in choose(Node(0, ["a", "b"]), hellos, [{1: seen[1]}, {0: seen[0]}])]


def test_the_fastest_interface_that_works_is_chosen_and_no_bridge_is_tried():
    hellos = [hello(0), hello(1)]
    assert [one.name for one in candidates(hellos, routed=True)[1]] == ["eth1", "eth10"]
    assert chosen(hellos) == ["eth10", "eth10"]
    assert chosen(hellos, dead=["eth10"]) == ["eth1", "eth1"]
    assert chosen([hello(n, Interface("ib0", f"10.2.0.{n}", "10.2.0.0/24")) for n in (1, 2)]) == [
        "ib0",
        "ib0",
    ]
    assert chosen([hello(n, forced={"NCCL_SOCKET_IFNAME": "=eth1"}) for n in (0, 1)]) == ["eth1", "eth1"]


def test_another_subnet_is_tried_only_in_the_second_round():
    hellos = [hello(n, Interface("eth2", f"10.{5 + n}.0.1", f"10.{5 + n}.0.0/24")) for n in (0, 1)]
    assert "eth2" not in [one.name for one in candidates(hellos, routed=False)[0]]
    assert chosen(hellos, dead=["eth1", "eth10"]) == ["eth2", "eth2"]


@pytest.mark.parametrize(
    ("value", "said"),
    [("^docker0", "selects lo "), ("docker", "selects docker0 "), ("ens5", "matches no interface")],
)
def test_a_setting_that_cannot_work_is_refused_with_one_that_would(value, said):
    with pytest.raises(CheckFailed, match=f"node 1 .b., NCCL_SOCKET_IFNAME=.* {said}") as failure:
        chosen([hello(0), hello(1, forced={"NCCL_SOCKET_IFNAME": value})])
    assert "set it to eth10" in failure.value.incident.remedy


def test_nccl_takes_prefixes_and_gloo_whole_names():
    among = hello(0).interfaces[::-1]
    assert selected_by("NCCL_SOCKET_IFNAME", "eth1", among)[0].name == "eth10"
    assert selected_by("NCCL_SOCKET_IFNAME", "^=eth10,eth", among)[0].name == "eth1"
    assert [one.name for one in selected_by("GLOO_SOCKET_IFNAME", "eth1,lo", among)] == [
        "eth1",
        LOOPBACK.name,
    ]
    assert selected_by("GLOO_SOCKET_IFNAME", "eth", among) == []


def test_versions_must_agree():
    with pytest.raises(CheckFailed, match=r"torch is 2.9.0 on node 1 \(b\), but 2.13.0 on node 0"):
        compare_versions(Node(0, ["a", "b"]), [hello(0), hello(1, torch="2.9.0")])

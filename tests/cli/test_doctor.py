import pytest


@pytest.mark.slow
def test_doctor_describes_this_machine_and_makes_no_run(runyard):
    report = runyard.json("doctor")
    (node,) = report["nodes"]
    assert "127.0.0.1" in [interface["address"] for interface in node["interfaces"]]
    assert node["spaces"]["home"]["free"] > 0 and node["precision"] in ("fp32", "bf16")
    assert (report["findings"], runyard.run_folders()) == ([], [])
    assert "resources.KEY=VALUE" in runyard.refuses("doctor", "optim.lr=1")


@pytest.mark.slow
def test_doctor_measures_between_two_nodes_and_names_a_wrong_interface(on_slurm):
    printed = on_slurm("doctor", "--on", "slurm").stdout
    assert printed.startswith("node1\n") and "\nnode2\n" in printed and printed.endswith("No fault found.\n")
    assert printed.count(", chosen") == printed.count("/s all-reduce over 2 ranks") == 2
    assert printed.count("/s to node 0") == 1
    (finding,) = on_slurm.json("doctor", "--on", "slurm", "env.GLOO_SOCKET_IFNAME=lo", code=1)["findings"]
    assert "GLOO_SOCKET_IFNAME=lo" in finding["cause"] and "eth0" in finding["remedy"]

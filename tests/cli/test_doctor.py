import pytest
from train.training import tiny_job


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


@pytest.mark.slow
def test_a_recipe_fails_on_a_gpu_that_it_cannot_use_and_doctor_says_the_same(runyard):
    runyard.env["CUDA_VISIBLE_DEVICES"] = "99"
    runyard("run", tiny_job(runyard, {"train.device": "auto"}), "resources.gpus=1", code=1)
    (failure,), (fault,) = runyard.json("why")["findings"], runyard.json("doctor", code=1)["findings"]
    assert (failure["cause"], failure["remedy"]) == (fault["cause"], fault["remedy"])
    assert "cannot use the GPUs" in fault["cause"] and "resources.gpus=0" in fault["remedy"]

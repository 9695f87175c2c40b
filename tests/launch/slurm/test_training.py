"""Recipes on a real Slurm: offline nodes, warnings, preemption, two nodes, and a node that dies."""

import json
import re
import sys

import pytest
from launch.slurm.on_slurm import attempts, job_of, slurm, target, wait_for_an_empty_queue, wrap
from train.training import TINY, changed, ending, prose, stored

from support import cluster_slurm, wait_until
from support.gated import Board

pytestmark = pytest.mark.slow

# GPT-2, slowed down for as long as a file exists, so that a test can act in mid-run on any machine.
PACED = """
    import os, time
    from runyard.recipes.gpt2.recipe import GPT2Recipe

    class Paced(GPT2Recipe):
        def batch(self, draw, model):
            if os.path.exists(os.environ["BRAKE"]):
                time.sleep(0.3)
            return super().batch(draw, model)
"""
SERVER = """
import http.server
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
print(server.server_port, flush=True)
server.serve_forever()
"""


def paced_job(runyard, data, **resources):
    """Returns the file that slows it."""
    brake = runyard.home.parent / "brake"
    runyard.env["BRAKE"] = str(brake)
    runyard.write("paced.py", PACED)
    runyard.write("book.txt", prose())
    changes = {"data.train": data, "train.steps": 150, "train.log_every": 1, "train.checkpoint_every": 1000}
    changes["optim.schedule_steps"] = None  # so that every step changes the weights
    job = {"recipe": "paced:Paced", "config": changed(TINY, changes), "resources": resources}
    runyard.write("job.yaml", json.dumps(job))
    return brake


def wait_for_a_step(runyard, run, attempt):
    path = runyard.home / f"{run}/attempt-{attempt}/metrics.jsonl"
    wait_until(lambda: path.exists() and path.stat().st_size, timeout=300, interval=0.1)


def saved_by(runyard, run, attempt):
    return sorted((runyard.home / f"{run}/attempt-{attempt}").glob("checkpoints/step-*"))


def test_a_run_that_is_warned_and_preempted_twice_ends_as_a_local_one_does(on_slurm, tmp_path):
    cluster = on_slurm.cluster
    log = cluster.folder / "login-env.log"
    log.unlink(missing_ok=True)
    # On the login host's loopback, which no node can reach.
    server = cluster.spawn("login", ["env", f"--chdir={on_slurm.project}", sys.executable, "-c", SERVER])
    try:
        port = wait_until(lambda: re.match(r"(\d+)\n", log.read_text()))[1]
        brake = paced_job(on_slurm, f"http://127.0.0.1:{port}/book.txt", cpus=1)
        on_slurm("run", "job.yaml")
        target(on_slurm, partition="graceful")
        planned = on_slurm("plan", "job.yaml", "resources.time=2m", "--on", "slurm").stdout
        assert "#SBATCH --time=2\n#SBATCH --signal=B:USR1@30\n#SBATCH --requeue\n" in planned
        on_slurm.env["RUNYARD_CACHE"] = str(tmp_path / "empty")
        brake.touch()
        asked = wrap(on_slurm, "scontrol")
        on_slurm("run", "job.yaml", "resources.time=1h", "--on", "slurm", "--detach")
    finally:
        server.kill()
        server.wait()
    watching, job = on_slurm.start("wait", 2), job_of(on_slurm)
    urgent = ["srun", "--partition=urgent", "--nodes=2", "--exclusive", "true"]

    wait_for_a_step(on_slurm, 2, 1)
    slurm(on_slurm, "scancel", "--batch", "--signal=USR1", job)  # the warning before the time limit
    wait_for_a_step(on_slurm, 2, 2)
    assert len(saved_by(on_slurm, 2, 1)) == 1
    assert [call for call in asked() if call.startswith("requeue")] == [f"requeue {job}"]
    slurm(on_slurm, *urgent)  # with a grace time, in which the job is left to requeue itself
    wait_for_a_step(on_slurm, 2, 3)
    slurm(on_slurm, "scontrol", "update", "partition=graceful", "gracetime=0")
    slurm(on_slurm, *urgent)  # with none, so that Slurm requeues it
    slurm(on_slurm, "scontrol", "update", "partition=graceful", "gracetime=120")
    brake.unlink()

    assert "done" in watching.communicate()[0] and watching.returncode == 0
    assert attempts(on_slurm, 2) == [
        ("interrupted", "it reached its time limit on Slurm"),
        ("interrupted", "Slurm preempted it"),
        ("interrupted", "Slurm preempted it"),
        ("done", ""),
    ]
    starts = [attempt.training().start_step for attempt in stored(on_slurm, 2).attempts()]
    assert starts[0] == 0 and starts == sorted(set(starts))
    assert ending(stored(on_slurm, 2)) == ending(stored(on_slurm, 1))
    assert "warning" not in on_slurm("logs", 2).stdout


def test_two_nodes_train_one_model_and_recover_from_a_killed_node(on_slurm):
    brake = paced_job(on_slurm, "book.txt")
    common = ["job.yaml", "train.checkpoint_every=2", "train.steps=60", "env.OMP_NUM_THREADS=1"]
    on_slurm("run", *common, "resources.processes=2")
    brake.touch()
    on_slurm("run", *common, "resources.nodes=2", "--on", "slurm", "--detach")
    wait_until(lambda: len(saved_by(on_slurm, 2, 1)) >= 1, timeout=300, interval=0.1)
    for node in ("node1", "node2"):
        assert any("runyard.worker" in process.cmdline() for process in on_slurm.cluster.processes(node))
    watching = on_slurm.start("wait", 2)

    on_slurm.cluster.kill("node2")
    try:
        wait_until((on_slurm.home / "2/attempt-2").exists)
    finally:
        brake.unlink()
        cluster_slurm.boot(on_slurm.cluster, "node2")

    assert "done" in watching.communicate()[0] and watching.returncode == 0
    (first, reason), last = attempts(on_slurm, 2)
    assert first == "failed" and "node2" in reason and last == ("done", "")
    assert stored(on_slurm, 2).latest().training().start_step > 0
    assert ending(stored(on_slurm, 2)) == ending(stored(on_slurm, 1))


def test_a_job_comes_back_from_the_death_of_its_first_node_but_not_from_a_cut_link(on_slurm):
    board, cluster = Board(on_slurm), on_slurm.cluster
    job = {"command": board.command("rank"), "resume": True, "resources": {"nodes": 2}}
    on_slurm.write("job.yaml", json.dumps(job))
    on_slurm("run", "job.yaml", "--on", "slurm", "--detach")
    board.wait_for_starts(2)
    cluster.kill("node1")
    slurm(
        on_slurm, "scontrol", "update", "node=node1", "state=down", "reason=silent"
    )  # as after five minutes
    cluster_slurm.boot(cluster, "node1")
    board.wait_for_starts(4)

    with cluster.cut("node1", "node2"):
        on_slurm("wait", 1, code=1)
        wait_for_an_empty_queue(on_slurm)
    died, cut = attempts(on_slurm, 1)
    assert died == ("failed", "its node failed, or Slurm killed it before it had saved")
    assert cut[0] == "failed"
    cause = on_slurm.json("why", 1)["findings"][0]["cause"]
    assert "link" in cause and "node1" in cause and "node2" in cause
    assert len(board.starts()) == 4

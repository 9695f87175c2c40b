"""Against a real Ray cluster of two nodes. A submission costs seconds, so each test shows several things."""

import json
import os
import secrets
import signal

import pytest
import yaml
from train.training import contents, steps_saved, stored, tiny_job

from runyard.store import checkpoints
from runyard.store.metrics import last_values
from runyard.store.status import state_of

from support import cluster_fixtures, cluster_ray, is_alive, wait_until
from support.cluster_fixtures import OnCluster
from support.gated import Board

pytestmark = pytest.mark.slow

# The nodes' GPUs are made up, and a recipe that was given one would fail.
ENDLESS = {"train.steps": 10**7, "optim.schedule": "constant", "optim.lr": 0.001, "train.device": "cpu"}
SAVES_SLOWLY = """
    import os, signal, subprocess, sys, time
    def save(*_):
        time.sleep(5)  # longer than Ray would wait
        open(os.environ["RUNYARD_OUTPUT"] + "/saved", "w").close()
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 900"], start_new_session=True)
    print("pids", os.getpid(), child.pid, os.getppid(), flush=True)
    time.sleep(900)
"""
ASK = """
import json, sys
from runyard.launch.ray.api import RayApi
print(json.dumps(RayApi(None)._call(sys.argv[1])))
"""


@pytest.fixture(scope="module")
def cluster():
    """This file's own, since it kills a node, and Ray is too heavy to leave running."""
    yield from cluster_fixtures.cluster.__wrapped__()


@pytest.fixture
def on_ray(cluster, tmp_path):
    driver = OnCluster(tmp_path, cluster.start("ray"))
    yield driver
    driver.close()


def ask(on_ray, path):
    return json.loads(on_ray.cluster.run("login", "python", "-c", ASK, path, env=on_ray.env).stdout)


def wait_for_an_empty_cluster(on_ray):
    def is_empty():
        groups = ask(on_ray, "/api/v0/placement_groups?limit=1000")["data"]["result"]["result"]
        jobs = [job for job in ask(on_ray, "/api/jobs/") if job["status"] in ("PENDING", "RUNNING")]
        return not jobs and all(group["state"] == "REMOVED" for group in groups)

    wait_until(is_empty, interval=1)


def weights(on_ray, number):
    files = contents(checkpoints.choose(stored(on_ray, number), "last").path)
    return files["model.safetensors"], files["optimizer.safetensors"]


def step_of(on_ray, number):
    return last_values(stored(on_ray, number)).get("step", 0)


def pids_of(on_ray, number):
    log = stored(on_ray, number).latest().log_path
    wait_until(lambda: log.exists() and "pids" in log.read_text(), timeout=600)
    return [int(word) for word in log.read_text().split()[1:4]]


def test_what_cannot_run_is_refused_before_any_run_is_made(on_ray):
    def refusal(*settings, **env):
        return on_ray.refuses("run", "job.yaml", "--on", "ray", *settings, env=env)

    on_ray.write("job.yaml", "command: 'true'")
    assert "3 nodes with 1 CPU" in (said := refusal("resources.nodes=3")) and "2 nodes with 2 CPU" in said
    assert "2 GPU" in refusal("resources.gpus=2")
    assert "whole numbers" in refusal("resources.cpus=1.5")
    assert "refused the token" in refusal(RAY_AUTH_TOKEN="made-up-token")
    assert "asks for a token" in refusal(RAY_AUTH_TOKEN_PATH=str(on_ray.project / "none"))
    assert "starts no cluster" in refusal(RAY_ADDRESS="http://node2:8265")
    assert "starts no cluster" in refusal(RAY_ADDRESS="local")
    assert [one for one in on_ray.cluster.processes("login") if one.name() in ("raylet", "gcs_server")] == []
    planned = on_ray("plan", "job.yaml", "--on", "ray", "resources.nodes=3", env={"RAY_ADDRESS": "local"})
    assert "1 run of 3 nodes with 1 CPU" in planned.stdout


def test_a_driver_that_cannot_start_leaves_no_run_queued(on_ray):
    on_ray.write("runyard.yaml", "targets: {far: {backend: ray, python: /no/such/python}}")
    said = on_ray("run", "--on", "far", "--", "true", code=1).stderr
    assert "/no/such/python" in said and on_ray.statuses() == ["failed"]
    assert "/no/such/python" in json.dumps(on_ray.json("why", "1")["findings"])
    assert list((on_ray.home / "launchers").iterdir()) == []
    on_ray("resume", "1", "--on", "ray")
    assert on_ray.statuses() == ["done"]


def test_a_sweep_keeps_its_limit_its_needs_and_its_secret_without_the_terminal(on_ray):
    board, token = Board(on_ray), f"made-up-{secrets.token_hex(8)}"
    target = {"backend": "ray", "setup": ["export GREETING='a b'"], "ray_resources": {"node2": 1}}
    on_ray.write("runyard.yaml", yaml.safe_dump({"targets": {"lab": target}}))
    seen = 'printf %s "$(hostname) $GREETING $CUDA_VISIBLE_DEVICES $RAY_USAGE_STATS_ENABLED $HF_TOKEN"'
    first = f"{seen} > {board.path}/seen; until [ -e {board.path}/go-first ]; do sleep 0.1; done"
    jobs = [
        {"name": "first", "command": first, "resources": {"gpus": 1}},
        {
            "command": board.command("{n}"),
            "needs": "first",
            "resources": {"cpus": 0.5},
            "sweep": {"parameters": {"n": [1, 2, 3]}, "parallel": 2},
        },
    ]
    on_ray.write("job.yaml", yaml.safe_dump({"jobs": jobs}))
    terminal = on_ray.start("run", "job.yaml", "--on", "lab", env={"HF_TOKEN": token})
    wait_until(lambda: (board.path / "seen").exists(), timeout=600)
    os.killpg(terminal.pid, signal.SIGKILL)
    assert on_ray.statuses() == ["running", "queued", "queued", "queued"] and board.starts() == []
    board.release("first")
    starts = board.wait_for_starts(2)
    needed = stored(on_ray, 1).latest().outcome()
    assert all(stored(on_ray, n).latest().start().time > needed.time for n in (2, 3))
    assert {start["CUDA_VISIBLE_DEVICES"] for start in starts} == {""}
    assert (board.path / "seen").read_text() == f"node2 a b 0 0 {token}"
    assert on_ray.statuses() == ["done", "running", "running", "queued"]
    board.release()
    on_ray("wait", "1-4")
    assert stored(on_ray, 4).latest().start().time > min(
        stored(on_ray, n).latest().outcome().time for n in (2, 3)
    )
    assert sorted(board.ends()) == ["1", "2", "3"]
    wait_for_an_empty_cluster(on_ray)
    kept = [path for top in (on_ray.home, on_ray.cluster.folder / "ray") for path in top.rglob("*")]
    assert [path for path in kept if path.is_file() and token.encode() in path.read_bytes()] == []
    for path in ("/api/jobs/", "/api/v0/actors?detail=1", "/api/v0/tasks?detail=1"):
        assert token not in json.dumps(ask(on_ray, path))


def test_a_cancel_and_a_stop_by_ray_leave_time_to_save_and_no_process(on_ray):
    on_ray.write("job.py", SAVES_SLOWLY)
    job = {"command": ["python", "job.py", "{n}"], "resume": {"args": ["again"]}, "retries": 1}
    job |= {"resources": {"cpus": 2}, "env": {"RUNYARD_GRACE": "8"}}
    on_ray.write("job.yaml", yaml.safe_dump({**job, "sweep": {"parameters": {"n": [1, 2, 3, 4]}}}))
    on_ray("run", "job.yaml", "--on", "ray", "--detach")
    pids = pids_of(on_ray, 1) + pids_of(on_ray, 2)
    wait_until(lambda: "for Ray to find 1 node with 2 CPU" in state_of(stored(on_ray, 3)).reason)
    on_ray("cancel", "3")
    (ray_job,) = [job for job in ask(on_ray, "/api/jobs/") if job["status"] == "RUNNING"]
    cancelling = on_ray.start("cancel", "1")
    wait_until(stored(on_ray, 1).latest().stopping_path.exists)
    cluster_ray.ray_command(on_ray.cluster, "job", "stop", "--no-wait", ray_job["submission_id"])
    cancelling.wait()
    wait_for_an_empty_cluster(on_ray)
    assert on_ray.statuses() == ["cancelled", "interrupted", "cancelled", "interrupted"]
    assert all((stored(on_ray, number).output_dir / "saved").exists() for number in (1, 2))
    assert [len(stored(on_ray, number).attempts()) for number in (1, 2, 3, 4)] == [1, 1, 1, 1]
    assert not any(map(is_alive, pids))


def test_a_recipe_cancelled_on_ray_saves_the_bits_of_a_local_run(on_ray):
    job = tiny_job(on_ray, ENDLESS)
    on_ray("run", job, "--on", "ray", "--detach", env={"RAY_ADDRESS": "node1:6379"})
    wait_until(lambda: step_of(on_ray, 1), timeout=600)
    on_ray("cancel", "1")
    (saved,) = steps_saved(stored(on_ray, 1))
    assert on_ray.statuses() == ["cancelled"] and saved >= step_of(on_ray, 1)
    on_ray("run", job, f"train.steps={saved}")
    assert [stored(on_ray, n).latest().start().supervisor.host[:4] for n in (1, 2)] == ["node", "logi"]
    assert weights(on_ray, 1) == weights(on_ray, 2)


def test_two_nodes_train_one_model_and_recover_from_a_killed_node(on_ray):
    job = tiny_job(on_ray, {**ENDLESS, "train.checkpoint_every": 20})
    on_ray("run", job, "resources.nodes=2", "--on", "ray", "--detach")
    run = stored(on_ray, 1)
    wait_until(lambda: steps_saved(run) or state_of(run).outcome, timeout=600)
    on_ray.cluster.kill(cluster_ray.WORKER)
    try:
        statuses = set()
        wait_until(lambda: statuses.add(state_of(run).status) or len(run.attempts()) == 2, timeout=600)
        wait_until(lambda: "for Ray to find 2 nodes" in state_of(run).reason)
        assert statuses <= {"running", "queued"} and run.latest().start() is None  # not on one node alone
        assert "node2" in run.attempts()[0].outcome().reason
        reached = step_of(on_ray, 1)
    finally:
        cluster_ray.start_worker(on_ray.cluster)
    wait_until(lambda: step_of(on_ray, 1) > reached and run.latest().training(), timeout=600)
    wait_until(lambda: step_of(on_ray, 1) > run.latest().training().start_step > 0)
    on_ray("cancel", "1")
    on_ray("run", job, "resources.processes=2", "resources.cpus=2", f"train.steps={steps_saved(run)[-1]}")
    assert weights(on_ray, 1) == weights(on_ray, 2)
    wait_for_an_empty_cluster(on_ray)


def test_a_cut_link_ends_the_run_and_is_named(on_ray):
    """Keep this last: Ray may give the node up for good."""
    on_ray.write("job.py", SAVES_SLOWLY)
    on_ray.write(
        "job.yaml", "command: [python, job.py]\nresources: {nodes: 2}\nenv: {RUNYARD_NODE_TIMEOUT: 12}"
    )
    on_ray("run", "job.yaml", "--on", "ray", "--detach")
    pids = pids_of(on_ray, 1)
    with on_ray.cluster.cut("node1", "node2"):
        on_ray("wait", "1", code=1)
    (found,) = on_ray.json("why", "1")["findings"]
    assert "link between" in found["cause"] and "10.77.0.12" in found["cause"]
    wait_until(lambda: not any(map(is_alive, pids)))

"""What a real cluster cannot cheaply show, against a stand-in for its dashboard. Ray is never imported."""

import http.server
import importlib.metadata
import json
import threading

import pytest

from runyard.launch.ray import payload
from runyard.spec.target import Target
from runyard.store.launchers import Launcher
from runyard.store.records import DamagedRecord


@pytest.fixture
def dashboard(runyard):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.tokens.append(self.headers["Authorization"])
            nodes = {"result": {"result": [{"resources_total": {"CPU": 1}}]}}
            self.answer(200, json.dumps({"ray_version": server.version, "data": nodes}))

        def do_POST(self):
            server.jobs.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            key = server.jobs[-1]["runtime_env"]["env_vars"][payload.KEY_VARIABLE]
            token = server.jobs[-1]["submission_id"].removeprefix("runyard-")
            server.sent = payload.unseal(Launcher(runyard.home, token), key).env
            self.answer(500, "Traceback:\nNo available agent to submit job")

        def answer(self, code, text):
            self.send_response(code)
            self.end_headers()
            self.wfile.write(text.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.version, server.tokens, server.jobs = importlib.metadata.version("ray"), [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        target = {"address": f"http://127.0.0.1:{server.server_port}", "autoscaling": True}
        runyard.write("runyard.yaml", json.dumps({"targets": {"ray": target}}))
        runyard.env |= {"no_proxy": "127.0.0.1", "RAY_AUTH_TOKEN": "made-up-ray-token"}
        yield server
        server.shutdown()


def test_another_version_of_ray_is_refused(runyard, dashboard):
    dashboard.version = "2.9.0"
    assert "ray==2.9.0" in runyard.refuses("run", "--on", "ray", "--", "true")


def test_a_rejected_job_fails_its_runs_with_rays_message(runyard, dashboard):
    runyard.write("job.yaml", "command: 'true'\nresources: {nodes: 4, gpus: 8}")  # for the autoscaler to find
    said = runyard(
        "run", "job.yaml", "--on", "ray", "--detach", env={"HF_TOKEN": "made-up-hub"}, code=1
    ).stderr
    assert "No available agent" in said and runyard.statuses() == ["failed"]
    assert "asks for no token" in said and set(dashboard.tokens) == {None}
    (job,) = dashboard.jobs
    assert job["runtime_env"]["env_vars"]["RAY_USAGE_STATS_ENABLED"] == "0" and "made-up" not in json.dumps(
        job
    )


def test_a_cluster_that_asks_for_no_token_is_sent_no_secret(runyard, dashboard):
    runyard.write(".env", "DB_PASSWORD=made-up-in-a-file")
    secret = {
        "HF_TOKEN": "made-up-hub",
        "DATABASE": "postgres://me:made-up-login@db/x",
        "EXTRA": "--use made-up-hub",
        "MINE": "hf_" + "madeQxLkTzWpRvNbYcHgJfDsAeUiOoKmZt",
    }
    env = secret | {"DATA": "/sets/imagenet", "MAX_TOKENS": "512"}
    said = runyard("run", "--on", "ray", "--detach", "--", "true", env=env, code=1).stderr
    assert all(name in said for name in secret)
    assert not any(b"made" in value for value in dashboard.sent.values())
    assert (dashboard.sent[b"DATA"], dashboard.sent[b"MAX_TOKENS"]) == (b"/sets/imagenet", b"512")


@pytest.mark.parametrize("command", ["train --hub_token made-up-flag", "train --login $HF_TOKEN"])
def test_a_job_that_needs_a_secret_is_refused_where_no_token_is_asked_for(runyard, dashboard, command):
    runyard.write("job.yaml", f"command: {command}")
    said = runyard.refuses("run", "job.yaml", "--on", "ray", env={"HF_TOKEN": "made-up-hub"})
    assert "_TOKEN, but" in said and "RAY_AUTH_MODE=token" in said
    assert not dashboard.jobs and runyard.statuses() == []


def test_orders_are_unreadable_without_their_key_and_are_taken_once(tmp_path):
    launcher, env = Launcher.register(tmp_path), {b"HF_TOKEN": b"made-up-\xff-token"}
    orders = payload.Payload(target=Target(), attempts=[(1, 1)], watched=[], env=env)
    key = payload.seal(launcher, orders)
    assert b"made-up" not in payload.payload_path(launcher).read_bytes()
    assert payload.unseal(launcher, key) == orders and payload.seal(launcher, orders) != key
    assert [payload.take(launcher), payload.take(launcher)] == [True, False]


def test_orders_that_are_damaged_or_have_another_key_are_refused(tmp_path):
    launcher = Launcher.register(tmp_path)
    orders = payload.Payload(target=Target(), attempts=[(1, 1)], watched=[], env={})
    earlier_key, key = payload.seal(launcher, orders), payload.seal(launcher, orders)
    with pytest.raises(DamagedRecord):
        payload.unseal(launcher, earlier_key)
    content = payload.payload_path(launcher).read_bytes()
    payload.payload_path(launcher).write_bytes(content[:50] + content[50:70].swapcase() + content[70:])
    with pytest.raises(DamagedRecord):
        payload.unseal(launcher, key)

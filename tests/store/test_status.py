"""Runs on another host, which only their heartbeats speak for."""

import json
import os
import time

from runyard.store.launchers import STALE_SECONDS


def test_a_remote_run_is_running_until_its_heartbeat_is_stale(runyard):
    runyard("run", "--", "true")
    attempt = runyard.home / "1/attempt-1"
    (attempt / "outcome.json").unlink()
    start = json.loads((attempt / "start.json").read_text())
    start["supervisor"]["host"] = "another-host"
    (attempt / "start.json").write_text(json.dumps(start))
    assert runyard.statuses() == ["running"]
    assert "still running" in runyard.refuses("resume", "1")
    long_ago = time.time() - 2 * STALE_SECONDS
    os.utime(attempt / "start.json", (long_ago, long_ago))
    assert runyard.statuses() == ["lost"]
    (attempt / "heartbeat").touch()
    assert runyard.statuses() == ["running"]
    runyard("resume", "1", "--force")
    assert runyard.statuses() == ["done"]


def test_a_run_from_a_newer_release_is_not_misread(runyard):
    runyard("run", "--", "true")
    path = runyard.home / "1/run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    assert "newer runyard" in runyard("show", "1", code=1).stderr


def test_a_home_shares_its_folder_with_what_was_there(runyard):
    runyard.write("runs/7/events", "TensorBoard's default folder has the same name")
    here = {"RUNYARD_HOME": None}
    assert runyard.json("run", "--", "true", env=here)[0]["id"] == 8
    assert runyard("ls", env=here).stderr == ""
    assert "not a run" in runyard("rm", "7", env=here, code=2).stderr

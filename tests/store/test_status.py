"""Runs on another host, which only their heartbeats speak for."""

import json
import os
import time

import pytest

from runyard.store.launchers import STALE_SECONDS


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_from_a_newer_release_is_not_misread(runyard):
    runyard("run", "--", "true")
    path = runyard.home / "1/run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    assert "newer runyard" in runyard("show", "1", code=1).stderr


@pytest.mark.slow
def test_a_runs_folder_of_the_projects_own_is_left_alone(runyard):
    runyard.write("runs/go.sh", "echo mine")
    here = {"RUNYARD_HOME": None}
    assert runyard("run", "--", "sh", "runs/go.sh", env=here).stdout == "mine\n"
    assert runyard.json("show", "last", env=here)["path"] == str(runyard.project / "runyard-runs/1")


@pytest.mark.slow
def test_a_home_shares_its_folder_with_what_was_there(runyard):
    (runyard.home / "7").mkdir(parents=True)
    assert runyard.json("run", "--", "true")[0]["id"] == 8
    assert runyard("ls").stderr == ""
    assert "not a run" in runyard.refuses("rm", "7")


@pytest.mark.slow
def test_runs_follow_a_renamed_project(runyard):
    runyard.write(".gitignore", "data.txt")
    runyard.write("data.txt", "found" * 500_000)
    here = {"RUNYARD_HOME": None}
    runyard("run", "--", "sh", "-c", "head -c5 da*.txt", env=here)
    renamed = runyard.project.rename(runyard.project.with_name("renamed"))
    assert runyard("fork", "1", env=here, cwd=renamed).stdout == "found"


@pytest.mark.slow
def test_a_run_recorded_before_a_setting_existed_still_resumes(runyard):
    runyard.write("book.txt", "to be or not to be\n" * 200)
    runyard("run", "gpt2-tiny", "data.train=book.txt", "train.steps=1", "model.width=16", "resources.cpus=1")
    path = runyard.home / "1/run.json"
    record = json.loads(path.read_text())
    del record["job"]["config"]["optim"]["decay_vectors"]
    path.write_text(json.dumps(record))
    assert "runyard fork" in runyard.refuses("resume", "1", "optim.decay_vectors=true")
    assert runyard.json("resume", "1", "train.steps=2")[0]["metrics"]["step"] == 2

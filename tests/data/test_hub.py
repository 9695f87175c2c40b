import pytest

from runyard.data import hub
from runyard.launch.job.pins import PinnedRuns
from runyard.spec.job import Job
from runyard.store.pins import Pins
from runyard.store.records import RunRecord

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def move_branch(tmp_path, monkeypatch):
    """A cache as the Hub's client lays it out, with two commits of one model."""
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path))
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    model = tmp_path / "huggingface/models--lab--model"
    (model / "refs").mkdir(parents=True)
    for commit in (OLD, NEW):
        (model / "snapshots" / commit).mkdir(parents=True)
        for name in ("config.json", "model.safetensors"):
            (model / "snapshots" / commit / name).write_text(commit)
    hub.pin_revisions({})
    yield lambda branch, commit: (model / "refs" / branch).write_text(commit)
    hub.pin_revisions({})


def test_all_of_a_models_files_are_of_one_commit_and_its_pin_outlasts_the_branch(move_branch):
    move_branch("main", OLD)
    hub.model_file("lab/model", "config.json")
    move_branch("main", NEW)
    assert hub.model_file("lab/model", "model.safetensors").read_text() == OLD
    recorded = hub.revisions_read()
    assert recorded == {"lab/model": OLD}
    hub.pin_revisions({})
    assert hub.model_file("lab/model", "config.json").read_text() == NEW
    hub.pin_revisions(recorded)
    assert hub.model_file("lab/model", "config.json").read_text() == OLD


@pytest.mark.parametrize("revision", ["v1.0", OLD])
def test_a_name_may_end_in_a_revision(move_branch, revision):
    move_branch("main", NEW)
    move_branch("v1.0", OLD)
    assert hub.model_file(f"lab/model@{revision}", "config.json").read_text() == OLD
    assert hub.revisions_read() == {f"lab/model@{revision}": OLD}


def test_a_fork_keeps_its_parents_commit_unless_the_model_is_named_again():
    job = Job(name="a", directory="/", recipe="llm", config={"train": {"init_from": "lab/model"}})
    parent = RunRecord(id=1, created=0, job=job, revisions={"lab/model": OLD})
    runs = [(parent, Pins(revisions=parent.revisions))]
    assert PinnedRuns(runs).hold(job, {})[1].revisions == {"lab/model": OLD}
    assert PinnedRuns(runs, ["train.init_from"]).hold(job, {})[1].revisions == {}

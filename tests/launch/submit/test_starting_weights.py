"""A run's forks, resumes and added trials start from the weights that it started from."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def weights_of(runyard, run):
    return max(runyard.home.glob(f"{run}/attempt-*/checkpoints/*/model.safetensors")).read_bytes()


def test_further_training_and_removal_of_a_run_do_not_change_what_started_from_it(runyard):
    shutil.copytree(Path(__file__).parents[2] / "release/project", runyard.project, dirs_exist_ok=True)
    runyard("run", "line.yaml", "train.steps=2", "train.keep_checkpoints=1")
    runyard("run", "line.yaml", "train.steps=1", "train.init_from=last", "--sweep", "train.seed=1")
    runyard("resume", "1", "train.steps=4")
    runyard("fork", "2", "train.init_from=1")
    assert list(runyard.json("diff", "3")["data"]) == ["weights of train.init_from"]
    assert weights_of(runyard, 3) != weights_of(runyard, 2)

    runyard("rm", "1")
    runyard("fork", "2")
    assert runyard.json("diff", "4")["data"] == {}
    assert weights_of(runyard, 4) == weights_of(runyard, 2)
    runyard("resume", "s1", "--sweep", "train.seed=2")
    assert runyard.json("diff", "2", "5")["data"] == {}

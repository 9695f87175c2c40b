"""A sweep takes over an earlier release's trial only if runyard's code had no part in its result."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("job", "is_repeated"),
    [
        (["gpt.yaml", "train.steps=1", "--sweep", "train.seed=1"], True),
        (["line.yaml", "train.steps=1", "--sweep", "train.seed=1"], True),
        (["count.yaml", "inputs=[]", "--sweep", "by=1"], False),
    ],
    ids=["built-in recipe", "own recipe", "command"],
)
def test_a_new_release_repeats_the_trials_that_its_trainer_runs(runyard, tmp_path, job, is_repeated):
    shutil.copytree(Path(__file__).with_name("project"), runyard.project, dirs_exist_ok=True)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import os, runyard.base.version as v; v.VERSION = os.environ['AS']"
    )
    for version in ("98.0", "99.0"):
        runyard("run", *job, env={"PYTHONPATH": str(site), "AS": version})
    assert len(runyard.run_folders()) == 1 + is_repeated

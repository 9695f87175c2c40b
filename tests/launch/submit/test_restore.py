import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

SCRIPT = """
    import os, runyard, sys
    from helper import FACTOR
    print("result", FACTOR * float(sys.argv[2]), sys.argv[3], open(sys.argv[4]).read(), os.environ["MODE"])
    print(open("made.txt").read(), len(os.environ["HUB_TOKEN"]), runyard.config())
"""


def repeat(folder, **env):
    path = f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"
    return subprocess.run([folder / "run.sh"], env={"PATH": path, **env}, capture_output=True, text=True)


@pytest.mark.slow
def test_a_restored_run_gives_its_output_with_the_project_and_the_home_gone(runyard, tmp_path):
    runyard.write("train.py", SCRIPT)
    runyard.write("helper.py", "FACTOR = 3")
    runyard("run", "--", "sh", "-c", "printf w > w.pt; printf m > made.txt")
    words = [sys.executable, runyard.project / "train.py", "--lr", "0.5", "it's $x; (y)", "run:1/w.pt"]
    settings = ["needs=1", "env.MODE=a b", "env.HUB_TOKEN=made-up-Value-123"]
    printed = runyard("run", *settings, "--", *words).stdout
    assert printed == "result 1.5 it's $x; (y) w a b\nm 17 {'lr': 0.5}\n"
    runyard.write("helper.py", "FACTOR = 4")
    runyard("restore", 2, tmp_path / "first")
    assert "already exists" in runyard.refuses("restore", 2, tmp_path / "first")
    shutil.rmtree(runyard.project)
    shutil.rmtree(runyard.home)
    folder = (tmp_path / "first").rename(tmp_path / "a colleague's")
    script = (folder / "run.sh").read_text()
    assert "made-up" not in script and str(tmp_path) not in script and sys.executable not in script
    assert "HUB_TOKEN: is a secret" in repeat(folder).stderr
    assert repeat(folder, HUB_TOKEN="made-up-Value-123").stdout == printed
    assert f"click=={version('click')}\n" in (folder / "requirements.txt").read_text()


@pytest.mark.slow
def test_each_rank_is_started_and_a_failure_counts(runyard, tmp_path):
    runyard("run", "resources.processes=2", "--", "sh", "-c", 'echo $RANK/$WORLD_SIZE; [ -z "$FAIL" ]')
    runyard("restore", 1, tmp_path / "again")
    assert sorted(repeat(tmp_path / "again").stdout.split()) == ["0/2", "1/2"]
    assert repeat(tmp_path / "again", FAIL="1").returncode == 1


@pytest.mark.slow
def test_a_recipes_job_file_has_its_whole_config(runyard, tmp_path):
    runyard.write("book.txt", "to be or not to be\n" * 500)
    runyard("run", "gpt2-tiny", "data.train=book.txt", "train.steps=1", "train.batch_size=2")
    runyard("restore", 1, tmp_path / "again")
    (job,) = runyard.json("plan", tmp_path / "again/job.yaml")
    assert job["config"] == runyard.json("show", 1)["config"]


@pytest.mark.slow
def test_a_neighbour_that_the_command_names_is_said_to_be_missing(runyard, tmp_path):
    runyard.write("own.txt", "a")
    runyard.write("../datasets/few.txt", "b")
    runyard("run", "--", "cat", "own.txt", "../datasets/few.txt", "/dev/null")
    note = "outside its project, which are not here: ../datasets/few.txt\n"
    assert note in runyard("restore", 1, tmp_path / "again").stderr
    assert note in (tmp_path / "again/run.sh").read_text()

"""Runs the commands of docs/five-jobs.md as they stand."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from recipes.vilbert.toy import vqa_split

PAGE = (Path(__file__).parents[1] / "docs/five-jobs.md").read_text()
JOBS = dict(re.findall(r"^## ([\w-]+):.*?^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
RESULTS = {
    "GPT-2": ["valid/loss"],
    "Optimus": ["valid/elbo", "valid/elbo"],
    "UnsupervisedMT": ["valid/bleu"],
    "miniDALL-E": ["valid/psnr", "valid/prompt_accuracy"],
    "ViLBERT": ["valid/accuracy", "valid/accuracy"],
}


def lay_out(runyard, shared):
    shutil.copytree(
        shared / "formats/originals", runyard.project, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    runyard.project.chmod(0o755)
    words = (
        ["a dog", "the cat", "a child", "an old man"],
        ["sees", "hears", "likes"],
        ["a bird", "a boat", "the sea"],
    )
    lines = [" ".join([*parts, ".\n"]) for parts in itertools.product(*words)]
    for name in ("book.txt", "train.txt", "train.en"):
        runyard.write(name, "".join(lines * 3))
    runyard.write("train.fr", "".join(lines * 3).upper())
    for name, text in (
        ("test.txt", lines[:3]),
        ("valid.en", lines[:3]),
        ("valid.fr", map(str.upper, lines[:3])),
    ):
        runyard.write(name, "".join(text))
    for subset, numbers in (("train2014", range(6)), ("val2014", range(6, 9)), ("test2015", [9])):
        vqa_split(runyard.project / "vqa", subset, numbers)
    Image.new("RGB", (40, 30), "grey").save(runyard.project / "cat.jpg")


@pytest.mark.slow
@pytest.mark.parametrize("job", RESULTS)
def test_the_commands_end_in_a_result(runyard, shared, cluster, job):
    lay_out(runyard, shared)
    # The originals name real buckets and URLs, so this runs on a host with no route out.
    command = cluster.command("login", "bash", "-e", "-c", JOBS[job])
    ran = subprocess.run(command, cwd=runyard.project, env=runyard.env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for run, metric in zip(runyard.json("ls"), RESULTS[job], strict=True):
        assert run["status"] == "done" and run["metrics"][metric] >= 0

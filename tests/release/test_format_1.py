"""What runyard 0.1.0 stored still opens, whole. make_home.py says how each run was made.

Only the command line is driven, and the archive is never made again: if a test fails, mend the code.
"""

import json
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

pytestmark = pytest.mark.slow

ARCHIVE = Path(__file__).with_name("format-1") / "lab.tar.gz"
MADE_IN = "/mnt/lab"
UNBROKEN, INTERRUPTED, SHARDED, FORK = 1, 2, 3, 4  # of the recipe gpt2
OWN, OWN_INTERRUPTED = 5, 6
COMMAND, COMMAND_INTERRUPTED, ON_SLURM = 7, 8, 9
TRIALS = [10, 11, 12, 13, 14, 15]  # three are done, one was under way, and two have no values yet
STORED_CODE_SAYS = "counted by the stored code"


def unpack(driver):
    """Puts the archive around the driver's home, as if its runs had been made there."""
    folder = driver.home.parent
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(folder, filter="data")
    for path in [*folder.rglob("*.json"), *folder.rglob("script.sh")]:
        if MADE_IN in (text := path.read_text()):
            path.write_text(text.replace(f"{MADE_IN}/venv", sys.prefix).replace(MADE_IN, str(folder)))
    for name in ("count.py", "line.py"):  # so that only a snapshot can supply them
        (driver.project / name).write_text("raise SystemExit('this is not the stored code')\n")
    return driver


@pytest.fixture
def lab(runyard):
    return unpack(runyard)


def last_weights(home, run):
    folder = max((home / str(run)).glob("attempt-*/checkpoints/step-*"), key=lambda path: path.name)
    return {
        name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()
    }


def assert_same_weights(found, expected):
    """Within what another processor's rounding allows."""
    assert found.keys() == expected.keys() != set()
    for name, value in expected.items():
        # The keys' bias has no true gradient, so Adam enlarges its rounding errors.
        tolerance = 1e-3 if name.endswith("qkv.bias") else 1e-5
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance, err_msg=name)


def curve(lab, run, name):
    return {row["step"]: row[name] for row in lab.json("metrics", run) if name in row}


def test_every_run_is_listed(lab):
    runs = {run["id"]: run for run in lab.json("ls")}
    assert sorted(runs) == list(range(1, 16))
    unfinished = [INTERRUPTED, SHARDED, OWN_INTERRUPTED, COMMAND_INTERRUPTED, *TRIALS[3:]]
    assert {number: run["status"] for number, run in runs.items()} == {
        number: "interrupted" if number in unfinished else "done" for number in runs
    }
    assert (runs[UNBROKEN]["tags"], runs[UNBROKEN]["notes"]) == (["baseline"], ["the unbroken run"])
    assert (runs[FORK]["parent"], runs[FORK]["parent_step"]) == (UNBROKEN, 80)
    assert runs[FORK]["config"]["optim"]["lr"] == 1e-3
    assert (runs[COMMAND]["config"], runs[COMMAND]["metrics"]["total"]) == ({"by": 3}, 63)
    assert [number for number in sorted(runs) if runs[number]["sweep"] == "s1"] == TRIALS


@pytest.mark.parametrize("run", [UNBROKEN, SHARDED, FORK, OWN, COMMAND, ON_SLURM, TRIALS[3], TRIALS[5]])
def test_each_kind_of_run_is_shown(lab, run):
    shown = lab.json("show", run)
    assert (shown["id"], shown["environment"]["runyard"]) == (run, "0.1.0")
    assert shown["status"] in lab("show", run).stdout


def test_logs_metrics_and_differences_are_read(lab):
    assert STORED_CODE_SAYS in lab("logs", COMMAND).stdout
    assert curve(lab, COMMAND, "total") == {1: 3, 2: 9, 3: 18, 4: 30, 5: 45, 6: 63}
    assert list(curve(lab, UNBROKEN, "valid/loss")) == [40, 80, 120]
    assert "optim.lr" in lab("diff", FORK).stdout


@pytest.mark.parametrize(
    ("run", "unbroken"),
    [(INTERRUPTED, UNBROKEN), (SHARDED, UNBROKEN), (OWN_INTERRUPTED, OWN)],
    ids=["plain", "sharded", "own recipe"],
)
def test_a_resumed_recipe_ends_as_the_unbroken_run_did(lab, run, unbroken):
    lab("resume", run)
    assert json.loads((lab.home / f"{run}/attempt-2/training.json").read_text())["start_step"] >= 20
    assert_same_weights(last_weights(lab.home, run), last_weights(lab.home, unbroken))
    assert curve(lab, run, "train/loss") == pytest.approx(curve(lab, unbroken, "train/loss"), abs=1e-3)


def test_a_fork_from_a_checkpoint_ends_as_the_stored_fork_did(lab):
    lab("fork", UNBROKEN, "optim.lr=1e-3", "--at", 80)
    assert_same_weights(last_weights(lab.home, 16), last_weights(lab.home, FORK))


def test_an_own_recipe_is_evaluated_and_forked_with_the_split_that_it_had(lab):
    expected = curve(lab, OWN, "valid/loss")
    assert lab.json("eval", OWN)["valid/loss"] == pytest.approx(expected[60], rel=1e-4)
    lab("fork", OWN, "train.steps=20")
    assert curve(lab, 16, "valid/loss")[20] == pytest.approx(expected[20], rel=1e-4)


def test_an_own_recipe_samples_from_its_snapshot_with_its_assets(lab):
    value, unit = lab("sample", OWN, "--x", 1).stdout.split()
    assert (float(value), unit) == (pytest.approx(2, abs=0.2), "metres")  # the points lie about y = 3x - 1


def test_a_command_resumes_and_forks_with_its_snapshot(lab):
    assert lab("resume", COMMAND_INTERRUPTED).stdout.startswith("step=4 ")
    assert curve(lab, COMMAND_INTERRUPTED, "total") == {1: 2, 2: 6, 3: 12, 4: 20, 5: 30, 6: 42}
    assert lab("fork", COMMAND, "by=10").stdout.endswith(f"total=210.0\n{STORED_CODE_SAYS}\n")


def test_a_bayesian_sweep_finishes_without_repeating_a_trial(lab):
    before = [run["config"]["by"] for run in lab.json("ls", "10-13")]
    lab("resume", "s1")
    trials = lab.json("ls", "s1")
    assert [(run["id"], run["status"]) for run in trials] == [(number, "done") for number in TRIALS]
    values = [run["config"]["by"] for run in trials]
    assert values[:4] == before and len(set(values)) == 6
    assert [run["metrics"]["total"] for run in trials] == pytest.approx([21 * value for value in values])
    assert [len(lab.json("show", number)["attempts"]) for number in TRIALS[:4]] == [1, 1, 1, 2]


def test_a_pack_imports_into_a_new_home_and_resumes(lab):
    lab.env["RUNYARD_HOME"] = str(other := lab.home.with_name("other"))
    (lab.project / "points.txt").unlink()
    lab("import", lab.home.with_name("pack.tar"))
    assert lab.statuses() == ["interrupted", "done"]
    lab("resume", 1)
    assert_same_weights(last_weights(other, 1), last_weights(lab.home, OWN))
    assert lab("fork", 2, "by=1").stdout.endswith(f"total=21.0\n{STORED_CODE_SAYS}\n")


def test_a_bucket_copy_resumes_in_a_new_home(lab):
    lab.env["RUNYARD_HOME"] = str(other := lab.home.with_name("other"))
    assert "step 10/" not in lab("resume", lab.home.with_name("bucket")).stdout
    assert_same_weights(last_weights(other, 1), last_weights(lab.home, UNBROKEN))
    assert list(curve(lab, 1, "valid/loss")) == [40, 80, 120]


@pytest.mark.parametrize(("file", "jobs"), [("gpt.yaml", 1), ("count.yaml", 1), ("search.yaml", 6)])
def test_job_files_plan(lab, file, jobs):
    assert len(lab.json("plan", file, "--on", "small")) == jobs


def test_a_run_from_slurm_shows_its_ticket_and_forks_there(on_slurm):
    lab = unpack(on_slurm)
    assert "tickets/1/script.sh" in lab("show", ON_SLURM).stdout
    lab("fork", ON_SLURM, "by=1")
    assert curve(lab, 16, "total")[6] == 21
    assert "--partition=main" in (lab.home / "tickets/2/script.sh").read_text()


def test_a_job_that_was_pending_during_the_upgrade_runs(on_slurm):
    lab = unpack(on_slurm)
    lab.env["RUNYARD_HOME"] = str(home := lab.home.with_name("pending"))
    submit = ["sbatch", "--parsable", "--hold", "--partition=main", home / "tickets/1/script.sh"]
    job = lab.cluster.run("login", *submit, env=lab.env).stdout.strip()
    (home / "tickets/1/job.json").write_text(json.dumps(job))  # this Slurm gave it another number
    assert lab.statuses() == ["queued"]
    lab.cluster.run("login", "scontrol", "release", job)
    lab("wait", 1, "--timeout", 120)
    assert curve(lab, 1, "total")[6] == 84


def test_the_archive_names_only_the_place_where_it_was_made():
    with tarfile.open(ARCHIVE) as tar:
        texts = [tar.extractfile(member).read() for member in tar if member.isfile()]
    paths = {path for text in texts for path in re.findall(rb'(?<=[\s"=])/[a-z]{3,}/[a-z]+', text)}
    assert paths == {MADE_IN.encode()}

import csv
import io
import json
import math

import pytest

from runyard.launch.supervisor.bayes import suggest
from runyard.spec.sweep import Choice, Range


@pytest.mark.slow
def test_a_grid_runs_each_combination_once_as_previewed(runyard):
    runyard.write(
        "job.yaml",
        """
        command: [sh, -c, 'echo "$@" > "$RUNYARD_OUTPUT/got"', sh, "{a}", "{b}", "{c}"]
        sweep:
          parallel: 4
          parameters: {a: [1e-6, 1e-7, 0.0], b: [0, 1, x, 1.0], c: [false, true]}
        """,
    )
    preview = [" ".join(job["command"][4:]) + "\n" for job in runyard.json("plan", "job.yaml")]
    runs = runyard.json("run", "job.yaml")
    received = [(runyard.home / f"{run['id']}/output/got").read_text() for run in runs]
    assert received == preview
    assert len(set(received)) == len({run["name"] for run in runs}) == 24
    assert received[0] == "1e-6 0 false\n"


@pytest.mark.slow
def test_each_failure_is_reported_at_once_in_its_log_and_in_the_summary(runyard):
    script = 'case $1 in n=2) echo "disk on fire"; exit 1;; n=4) echo "bad shape"; exit 3;; esac'
    said = runyard(
        "run", "--sweep", "n=1,2,3,4", "sweep.parallel=1", "--", "sh", "-c", script, "sh", "n=0", code=1
    ).stderr
    assert runyard.statuses() == ["done", "failed", "done", "failed"]
    assert said.index("disk on fire") < said.index("run 3 started")
    summary = said.partition("2 of 4 runs did not succeed")[2]
    assert "disk on fire" in summary and "bad shape" in summary
    assert "disk on fire" in runyard("logs", "2").stdout and "bad shape" in runyard("logs", "4").stdout


@pytest.mark.slow
def test_the_ranking_groups_seeds(runyard):
    runyard.write(
        "job.yaml",
        """
        name: lr{lr}-seed{seed}
        command: echo accuracy=$(( {lr} * 10 + {seed} ))
        sweep: {metric: accuracy, goal: max, parameters: {lr: [1, 2], seed: [1, 3]}}
        """,
    )
    ranking = [line.split() for line in runyard("run", "job.yaml").stdout.splitlines()[-2:]]
    assert ranking == [
        ["1", "2", "22", "±", "1.4", "2", "done", "3,4"],
        ["2", "1", "12", "±", "1.4", "2", "done", "1,2"],
    ]
    assert runyard.json("show", "lr2-seed1")["id"] == 3
    assert runyard.json("ls", "--sweeps")[0]["statuses"] == {"done": 4}


@pytest.mark.slow
def test_trials_that_are_added_get_the_sweeps_new_length_and_need_room(runyard):
    runyard("run", "--sweep", "x=1", "--max-trials", "2", "--", "true", "x=0", "epochs=1")
    runyard("resume", "s1", "epochs=5")
    assert [run["config"]["epochs"] for run in runyard.json("resume", "s1", "--sweep", "x=2")] == [5, 5]
    assert "--max-trials" in runyard.refuses("resume", "s1", "--sweep", "x=3")


@pytest.mark.slow
def test_a_sweep_is_enlarged_with_its_recorded_code(runyard):
    runyard.write("train.sh", "echo old $1")
    runyard("run", "--sweep", "x=1,2", "--", "sh", "train.sh", "x=0")
    runyard.write("train.sh", "echo new $1")
    assert [run["config"]["x"] for run in runyard.json("resume", "s1", "--sweep", "x=2,3")] == [1, 2, 3]
    assert runyard("logs", "3").stdout == "old x=3\n"

    words = ["--sweep", "x={low: 0.0, high: 1.0}", "sweep.method=random", "--", "true", "x=0"]
    assert "--max-trials" in runyard.refuses("run", *words)
    runyard("run", "--max-trials", "2", *words)
    enlarged = runyard.json("resume", "s2", "--max-trials", "4")
    assert [run["config"] for run in enlarged] == [
        job["config"] for job in runyard.json("plan", "--max-trials", "4", *words)
    ]
    assert [run["id"] for run in enlarged] == [4, 5, 6, 7]


@pytest.mark.slow
def test_a_fork_can_be_a_sweep_and_be_enlarged(runyard):
    runyard.write("train.sh", "echo old $@")
    runyard("run", "--", "sh", "train.sh", "lr=1", "seed=1")
    runyard.write("train.sh", "echo new $@")
    runyard("fork", "1", "lr=2", "--sweep", "seed=2,3")
    forks = runyard.json("resume", "s1", "--sweep", "seed=4")
    assert [(run["parent"], run["config"]) for run in forks] == [
        (1, {"lr": 2, "seed": seed}) for seed in (2, 3, 4)
    ]
    assert runyard("logs", "4").stdout == "old lr=2 seed=4\n"


@pytest.mark.slow
def test_early_stopping_ends_poor_trials_and_still_succeeds(runyard):
    runyard.write(
        "job.yaml",
        """
        command: |
          echo step=1 loss=5; echo step=2 loss={x}
          [ {x} -lt 4 ] || sleep 600
          echo step=8 loss=0.{x}
        sweep:
          metric: loss
          parallel: 1
          early_stop: {min_step: 2, factor: 2}
          parameters: {x: [3, 9, 1, 7]}
        """,
    )
    runs = runyard.json("run", "job.yaml")
    assert [run["status"] for run in runs] == ["done", "stopped", "done", "stopped"]
    assert "step 2 was not in the best 2 of 4" in runs[3]["reason"]
    assert runyard.json("resume", "s1") == runs


@pytest.mark.slow
def test_no_trial_starts_once_the_target_is_reached(runyard):
    words = [
        "--sweep",
        "loss=5,1,4",
        "sweep.metric=loss",
        "sweep.goal=minimize",
        "sweep.target=2",
        "sweep.parallel=1",
        "--",
        "echo",
        "loss=0",
    ]
    assert [run["status"] for run in runyard.json("run", *words)] == ["done", "done", "stopped"]
    assert runyard.json("resume", "3")[0]["status"] == "done"


def test_bayesian_search_closes_in_on_the_optimum():
    parameters = {"lr": Range(low=1e-6, high=1.0, log=True), "kind": Choice(["a", "b", "c"])}
    history = []
    for seed in range(50):
        values = suggest(parameters, history, seed, random_trials=10)
        history.append((values, abs(math.log10(values["lr"]) + 4) + (values["kind"] != "b")))
    costs = [cost for _, cost in history]
    # A random draw costs 2.33 on average.
    assert sum(costs[-20:]) / 20 < 1.3
    assert min(costs) < 0.1


@pytest.mark.slow
def test_awkward_values_stay_text_in_commands_names_and_csv(runyard, tmp_path):
    values = ['it\'s "so"', f"$(touch {tmp_path}/oops)", "../../a b", "two\nlines", "日本語 ñ", "=1+1", "{v}"]
    job = {
        "name": "{v}",
        "command": 'printf %s {v} > "$RUNYARD_OUTPUT/v"',
        "sweep": {"parameters": {"v": values}},
    }
    runyard.write("job.json", json.dumps(job))
    runs = runyard.json("run", "job.json")
    assert [(runyard.home / f"{run['id']}/output/v").read_text() for run in runs] == values
    assert [run["name"] for run in runs] == values
    assert not (tmp_path / "oops").exists()
    rows = list(csv.DictReader(io.StringIO(runyard("ls", "--csv").stdout)))
    assert [row["v"] for row in rows] == [row["name"] for row in rows] == [*values[:5], "'=1+1", "{v}"]
    assert len(runyard("ls").stdout.splitlines()) == 1 + len(values)

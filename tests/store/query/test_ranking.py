"""Which setting a sweep puts first, and what its search and early stopping act on."""

import json
import math

import pytest

from runyard.base.errors import UserError
from runyard.launch.supervisor.early_stop import EarlyStopper
from runyard.store.run import Attempt
from runyard.store.sources import Declaration, declare
from runyard.store.sweeps import Halving


def two_trials(lab, metric, **rules):
    return lab.sweep([({"x": x}, [{metric: x}]) for x in (0.5, 0.1, 0.9)], metric=metric, **rules)


@pytest.mark.parametrize(
    ("metric", "goal", "end"),
    [
        ("val/accuracy", None, "highest"),
        ("reward_loss", None, "lowest"),
        ("val/accuracy", "minimize", "lowest"),  # as every sweep of 0.1.0 stored it
        ("fitness", "maximize", "highest"),
    ],
)
def test_a_ranking_says_its_metric_direction_and_values(lab, metric, goal, end):
    two_trials(lab, metric, goal=goal)
    heading, rows = lab.ranking("s1")
    assert heading == f"sweep s1 (job), {end} {metric} first, by last values"
    assert rows[0][:2] == ["1", "0.9" if end == "highest" else "0.1"]
    best = [row["settings"]["x"] for row in lab.json("table") if row["metrics"][metric]["best"]]
    assert best == [float(rows[0][1])]


def test_nothing_is_best_until_the_script_or_the_user_gives_a_direction(lab):
    two_trials(lab, "fitness")
    heading, rows = lab.ranking("s1")
    assert "not ranked" in heading and [row[:2] for row in rows] == [["-", "0.5"], ["-", "0.1"], ["-", "0.9"]]
    assert "textbf" not in lab("table", "--latex").stdout
    with pytest.raises(UserError, match="--goal fitness=max"):
        lab("table", "--at", "best")
    declare(Attempt(lab.home.run("2"), 1), [Declaration(name="fit*", goal="maximize")])
    assert lab.ranking("s1")[1][0][:2] == ["1", "0.9"]
    assert lab.ranking("s1", "--goal", "fitness=min")[1][0][:2] == ["1", "0.1"]


@pytest.mark.parametrize("at", ["last", "best"])
def test_a_setting_whose_seeds_diverged_is_shown_so_and_ranks_below(lab, at):
    ends = {(1, 1): 0.1, (1, 2): math.nan, (1, 3): math.inf, (2, 1): 0.5, (2, 2): 0.5, (2, 3): 0.5}
    trials = [
        ({"lr": lr, "seed": seed}, [{"loss": 0.6 * lr}, {"loss": end}]) for (lr, seed), end in ends.items()
    ]
    lab.sweep(trials, metric="loss", at=at)
    first, second = lab.ranking("s1")[1]
    assert first[:2] == ["1", "2"] and " ".join(second).endswith("1 done, 2 diverged 1,2,3")
    header, row, _ = lab.cells("s1")
    assert (header[-1], row[-1], row[2]) == ("diverged", "2 (seed 2, seed 3)", "1" if at == "last" else "3")
    assert [row["metrics"]["loss"]["best"] for row in lab.json("table", "s1")] == [False, True]
    assert lab("ls").stdout.count("diverged") == 2


def test_a_sweep_without_a_metric_ranks_by_one_whose_direction_is_known(lab):
    lab.sweep([({"x": 1}, [{"batches": 9, "top1": 0.5}])], goal="minimize")  # the default that 0.1.0 stored
    assert "highest top1 first" in lab.ranking("s1")[0]


def test_a_nan_in_another_metric_is_no_divergence(lab):
    lab.add({}, [{"loss": 1, "grad_norm": math.inf, "AP_small": math.nan}])
    assert lab.json("ls")[0]["diverged"] is False and "diverged" not in lab.cells("-m", "loss")[0]


@pytest.mark.parametrize(("at", "stops"), [("last", True), ("best", False), ("best:val_loss", True)])
def test_early_stopping_judges_the_value_that_the_ranking_takes(lab, at, stops):
    steady = [{"acc": 0.7, "val_loss": 1}] * 2
    peaked = [{"acc": 0.8, "val_loss": 2}, {"acc": 0.6, "val_loss": 1}, {"acc": 0.99, "val_loss": 0}]
    halving = Halving(min_step=2, max_step=3, factor=2, unit="step")
    trials = [({"x": 1}, steady), ({"x": 2}, peaked)]
    sweep = lab.sweep(trials, metric="acc", goal="maximize", at=at, early_stop=halving)
    verdicts = [EarlyStopper(run.latest(), sweep, sweep.record(), []).verdict() for run in lab.home.runs()]
    assert [verdict is not None for verdict in verdicts] == [False, stops]


@pytest.mark.slow
def test_a_search_follows_the_name_or_asks_for_a_goal(runyard):
    words = [
        "--sweep",
        "x=0.1,0.9",
        "sweep.parallel=1",
        "--",
        "sh",
        "-c",
        "echo val/accuracy=$1",
        "-",
        "x={x}",
    ]
    for key in ("early_stop=asha", "target=1", "at=best", "method=bayes"):
        refusal = runyard.refuses("run", "sweep.metric=fitness", f"sweep.{key}", "--max-trials", 2, *words)
        assert "sweep.goal=maximize" in refusal
    runyard.write(
        "job.yaml",
        """
        command: echo val/accuracy={x}; echo val/accuracy=0.{x:.0f}
        sweep: {metric: val/accuracy, at: best, early_stop: asha, parallel: 1, parameters: {x: [0.1, 0.9]}}
        """,
    )
    heading, _, first, _ = runyard("run", "job.yaml").stdout.strip().splitlines()
    assert "highest val/accuracy first, by values at each run's highest val/accuracy" in heading
    assert first.split() == ["1", "0.9", "0.9", "done", "2"]


@pytest.mark.slow
def test_a_wandb_file_keeps_its_default_of_minimizing(runyard):
    runyard.write("train.py", "import sys; print('accuracy=' + sys.argv[1][4:])")
    runyard.write(
        "sweep.yaml",
        "program: train.py\nmethod: grid\nmetric: {name: accuracy}\nparameters: {x: {values: [1]}}",
    )
    assert "lowest accuracy first" in runyard("run", "sweep.yaml").stdout


@pytest.mark.slow
def test_a_stored_search_keeps_its_goal_when_it_is_enlarged(runyard):
    words = ["sweep.metric=accuracy", "sweep.goal=min", "sweep.target=0", "--", "echo", "accuracy=0"]
    runyard("run", "--sweep", "accuracy=2", *words)
    path = runyard.home / "sweeps/1/sweep-1.json"
    record = json.loads(path.read_text())
    del record["at"], record["blueprint"]["draft"]["data"]["sweep"]["goal"]  # as 0.1.0 stored its default
    path.write_text(json.dumps(record))
    assert "lowest accuracy first" in runyard("resume", "s1", "--sweep", "accuracy=1").stdout


@pytest.mark.parametrize(
    ("last", "status", "is_diverged"),
    [
        ({"lm loss": math.nan}, "done", True),
        ({"train_loss_step": math.nan, "train_loss_epoch": 2}, "done", True),
        ({"d_loss": math.nan, "g_loss": math.nan}, "done", True),
        ({"loss": math.nan}, "failed", True),
        ({"loss": 1, "aux_loss": math.nan}, "done", False),
        ({"loss": 1, "best_val_loss": math.inf, "loss_scale": math.inf}, "done", False),
    ],
)
def test_rankings_listings_and_why_agree_on_what_diverged(lab, last, status, is_diverged):
    trials = [
        ({"lr": 1, "seed": 1}, [{"acc": 0.9}]),
        ({"lr": 1, "seed": 2}, [{"acc": 0.8, **last}], status),
        ({"lr": 2, "seed": 1}, [{"acc": 0.5}]),
    ]
    lab.sweep(trials, metric="acc")
    assert lab.ranking("s1")[1][0][1] == ("2" if is_diverged else "1")
    if status == "done":
        assert ("diverged" in lab.json("ls", "--sweeps")[0]["statuses"]) == is_diverged
        assert bool(lab.json("why", 2)["findings"]) == is_diverged
    assert "nan" in lab("ls", "--csv").stdout.splitlines()[2].split(",")


def test_a_ranking_counts_the_seeds_behind_a_mean_if_one_lacks_the_metric(lab):
    lab.sweep([({"seed": 1}, [{"acc": 0.9}]), ({"seed": 2}, [{"loss": 1}])], metric="acc")
    assert lab.ranking("s1")[1] == [["1", "0.9", "(n=1)", "2", "done", "1,2"]]


def test_a_sweeps_goal_without_a_metric_holds_in_its_table_too(lab):
    lab.sweep([({"x": x}, [{"loss": x}]) for x in (1, 2)], goal="maximize")
    assert lab.ranking("s1")[1][0][:2] == ["1", "2"]
    assert [row["settings"]["x"] for row in lab.json("table") if row["metrics"]["loss"]["best"]] == [2]

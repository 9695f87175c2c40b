"""Tables for a paper: which values they take, which runs share a row, and their statistics."""

import csv
import io
import math
import random
import subprocess
import sys

import pytest

from runyard.base.errors import UserError
from runyard.cli.foreground import ending
from runyard.store.evaluations import Evaluation, store_evaluations
from runyard.store.metrics import SCRAPED, MetricsWriter, history
from runyard.store.query.best_step import values_at_best
from runyard.store.reported import write_reported
from runyard.store.sources import Declaration, declare
from runyard.store.status import summarize

# Student's sleep data (1908): each of ten patients under two drugs.
SLEEP = {
    "a": [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0],
    "b": [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4],
}


def test_at_best_takes_test_scores_at_the_best_validation_step(lab):
    for method, valid, test in (("base", [0.6, 0.7], [0.5, 0.65]), ("ours", [0.81, 0.61], [0.78, 0.9])):
        rows = [
            {"val/acc": a, "test/acc": b, "val/loss": 1 / at}
            for at, a, b in zip((1, 2), valid, test, strict=True)
        ]
        lab.add({"method": method}, rows)
    assert [row[1] for row in lab.cells("-m", "val/acc")[1:]] == ["0.7", "0.61"]
    assert "Last values" in lab("table").stdout
    assert [row[1] for row in lab.cells("-m", "val/acc", "--at", "best")[1:]] == ["0.7", "0.81"]
    assert [row[1] for row in lab.cells("-m", "test/acc", "--at", "best")[1:]] == ["0.65", "0.78"]
    assert "each run's lowest val/loss" in lab("table", "--at", "best").stdout
    assert [run["id"] for run in lab.json("ls", "--at", "best:val/acc", "--where", "val/acc>0.8")] == [2]
    assert lab.json("show", 2, "--at", "best:val/acc")["metrics"]["step"] == 1


def test_a_test_metric_never_picks_the_step_unasked(lab):
    lab.add({}, [{"test/acc": 0.9}, {"test/acc": 0.1}])
    with pytest.raises(UserError, match="name the metric"):
        lab("table", "-m", "test/acc", "--at", "best")


def test_a_value_from_another_step_is_not_passed_off_as_the_best_steps(lab):
    lab.add({}, [{"val_loss": 1}, {"val_loss": 2, "test_loss": 3}])
    result = lab("table", "-m", "test_loss", "--at", "best", "--csv")
    assert next(csv.DictReader(io.StringIO(result.stdout)))["test_loss mean"] == ""
    assert "not every run reported test_loss at its best step" in result.stderr


def test_a_final_score_is_not_averaged_or_ranked_over_just_the_runs_whose_best_step_was_their_last(lab):
    def trial(lr, seed, last):
        return {"lr": lr, "seed": seed}, [{"val_loss": 2}, {"val_loss": last, "test_acc": lr + seed}]

    trials = [trial(1, 0, 1), trial(1, 2, 3), trial(5, 0, 1), trial(5, 2, 1)]
    lab.sweep(trials, metric="test_acc", at="best:val_loss")
    cells = lab.cells("s1", "-m", "test_acc", "-m", "val_loss", "--digits", 1)
    assert [row[1:3] for row in cells[1:]] == [["-", "1.5 ± 0.7"], ["-", "1.0 ± 0.0"]]
    heading, rows = lab.ranking("s1")
    assert "not ranked" in heading and "--at last" in heading and [row[0] for row in rows] == ["-", "-"]
    assert [row["metrics"]["test_acc"]["mean"] for row in lab.json("table", "s1", "--at", "last")] == [2, 6]


def test_runs_are_grouped_and_found_by_the_value_that_their_script_reported(lab):
    for typed, used, seed in ((0.1, 0.4, 1), (0.4, 0.4, 2), (0.1, 0.1, 3)):
        write_reported(lab.add({"base-lr": typed, "seed": seed}, [{"loss": seed}]), {"base_lr": used})
    rows = [(row["settings"], row["runs"]) for row in lab.json("table")]
    assert rows == [({"base-lr": 0.1}, [3]), ({"base-lr": 0.4}, [1, 2])]
    assert "base-lr is as the script reported it, and not as typed, in run 1." in lab("table").stdout
    assert [run["id"] for run in lab.json("ls", "--where", "base-lr=0.4")] == [1, 2]
    assert next(csv.DictReader(io.StringIO(lab("ls", "--csv").stdout)))["base-lr"] == "0.4"
    assert "base-lr" in lab("diff", 1, 3).stdout


def test_trials_that_a_script_reports_alike_are_not_taken_for_more_seeds(lab):
    for lr in (1, 2):
        for seed in (1, 2):
            write_reported(lab.add({"lr": lr, "seed": seed}, [{"loss": lr}]), {"lr": 9})
    rows = [(row["settings"], row["runs"]) for row in lab.json("table")]
    assert rows == [({"lr": 9, "lr (typed)": 1}, [1, 2]), ({"lr": 9, "lr (typed)": 2}, [3, 4])]


@pytest.mark.parametrize("name", ["valid/loss", 'a "quoted\\ loss'])
def test_the_best_step_is_that_of_the_runs_history(lab, name):
    """Over several chunks, sources and attempts, with repeated steps and damaged lines."""
    draw = random.Random(0)

    def rows(first, last):
        values = (draw.choice([draw.random(), math.nan]) for _ in range(first, last))
        return [{"step": draw.randrange(first, last), draw.choice([name, "x"]): value} for value in values]

    first = lab.add({}, [*rows(0, 2500), {"step": 2400, name: -5}], recipe="gpt2", command=None)
    with MetricsWriter(first, SCRAPED) as printed:
        printed.write(3, {name: -9})
    declare(first, [Declaration(name=name, source="recipe", file="metrics.jsonl")])
    second = first.claim_repeat(is_retry=False)
    (second.path / "training.json").write_text('{"start_step": 2000, "total_steps": 3000}')
    lab.end(second, rows(2001, 2300))
    with (second.path / "metrics.jsonl").open("ab") as file:
        file.write(b'\xff{\n{"step": "x"}\n{"step": 1, "valid/loss": -1')
    finite = [row for row in history(first.run) if row.get(name) is not None]
    for goal, choose in (("minimize", min), ("maximize", max)):
        expected = choose(finite, key=lambda row: row[name])
        assert values_at_best(first.run, name, goal) == expected and expected[name] >= 0


def test_evaluations_are_in_tables_under_their_step_and_data(lab):
    run = lab.add({"data": {"test": None}}, [{"valid/loss": 1}, {"valid/loss": 2}], recipe="gpt2").run
    for step, split, file, value in [
        (2, "test", "a", 7),
        (1, "test", "a", 8),
        (2, "test", "b", 9),
        (2, "valid", "c", 3),
    ]:
        found = Evaluation(step=step, split=split, data=file, metrics={f"{split}/loss": value})
        store_evaluations(run, [found], {f"data.{split}": file, "train.device": "cpu"})
    last = {"step": 2, "valid/loss": 2, "test/loss": 7, "test/loss@b": 9, "valid/loss@c": 3}
    assert lab.json("ls")[0]["metrics"] == last
    assert lab.cells("-m", "test/loss", "--at", "best")[1][0] == "8"
    assert "test/loss is from runyard eval, at step 2." in lab("table", "-m", "test/loss").stdout
    assert len(lab.json("show", 1)["evaluations"]) == 4


@pytest.mark.parametrize(
    ("key", "text", "rows"),
    [
        ("output_dir", "out/s{seed}", 2),
        ("output_dir", "out/{letter}", 2),
        ("tag", "lr{lr}-{seed}", 2),
        ("model", "{letter}-{seed}", 6),
        ("fold", "{letter}", 6),
    ],
)
def test_seeds_share_a_row_whatever_their_output_folder(lab, key, text, rows):
    trials = [(lr, seed) for lr in (1, 2) for seed in (1, 2, 3)]
    for letter, (lr, seed) in zip("abcdef", trials, strict=True):
        lab.add({"lr": lr, "seed": seed, key: text.format(lr=lr, seed=seed, letter=letter)}, [{"loss": 1}])
    assert len(lab.cells()) == 1 + rows and lab("table").stderr == ""


def test_a_seed_that_was_run_again_counts_once(lab):
    for seed, loss in ((1, 1), (2, 4), (1, 3), (1, 2)):
        lab.add({"seed": seed}, [{"loss": loss}])
    assert lab.cells("--digits", 2)[1][:2] == ["3.00 ± 1.41", "2"]


def test_seeds_that_were_tested_on_different_data_are_not_averaged_or_compared(lab):
    for seed, file in ((1, "a"), (2, "a"), (3, "b")):
        run = lab.add({"data": {"test": None}, "seed": seed}, [{"valid/loss": 1}], recipe="gpt2").run
        found = Evaluation(step=1, split="test", data=file, metrics={"test/loss": seed})
        store_evaluations(run, [found], {"data.test": file})
    cells = [row["metrics"]["test/loss"] for row in lab.json("table", "-m", "test/loss")]
    assert sorted((cell["runs"], cell["best"]) for cell in cells) == [([1, 2], False), ([3], False)]


def test_a_name_that_alone_tells_experiments_apart_keeps_its_rows(lab):
    for name in ("base", "ours"):
        for seed in (1, 2):
            lab.add({"exp_name": name, "seed": seed}, [{"loss": 1}])
    assert [row[0] for row in lab.cells()] == ["exp_name", "base", "ours"]


@pytest.mark.slow
def test_every_change_of_a_fork_shows_in_columns_legend_and_diff(runyard):
    runyard.write("train.sh", "echo loss=1")
    runyard("run", "--", "sh", "train.sh", "--lr", "0.1")
    runyard("fork", "1", "--", "--amp", "--warmup", "100")
    runyard("fork", "1", "retries=3")
    for shown in (runyard("ls"), runyard("table"), runyard("plot", "1-3"), runyard("diff", "2", "3")):
        assert [word for word in ("amp", "warmup", "retries") if word not in shown.stdout] == []


def test_a_requeued_runs_time_is_that_of_all_its_attempts(lab):
    first = lab.add({}, [], status="interrupted", seconds=100)
    lab.end(first.claim_repeat(is_retry=False), [], seconds=20)
    shown = lab.json("show", 1)
    assert (shown["seconds"], [attempt["seconds"] for attempt in shown["attempts"]]) == (120, [100, 20])


def sleep_table(lab, seed_of):
    for drug, values in SLEEP.items():
        for patient, value in sorted(enumerate(values), key=lambda pair: pair[1]):
            lab.add({"drug": drug, "seed": seed_of(drug, patient)}, [{"score": value}])
    return [row["metrics"]["score"] for row in lab.json("table", "--ci", "--versus", "drug=a")]


@pytest.mark.slow
def test_intervals_and_paired_tests_match_scipy_and_the_textbook(lab):
    from scipy import stats

    baseline, ours = sleep_table(lab, lambda _, patient: patient)
    assert [ours["low"], ours["high"]] == pytest.approx(
        list(stats.ttest_1samp(SLEEP["b"], 0).confidence_interval())
    )
    assert ours["p"] == pytest.approx(stats.ttest_rel(SLEEP["b"], SLEEP["a"]).pvalue)
    assert (baseline["p"], ours["test"], ours["pairs"]) == (None, "paired", 10)
    assert lab.cells("--versus", "drug=a", "--digits", 3)[2][2] == "+1.580 [0.700, 2.460], p=0.003"
    assert lab.cells("--ci", "--confidence", 0.99, "--digits", 2)[2][1] == "2.33 ± 2.06"


@pytest.mark.slow
def test_runs_without_common_seeds_get_welchs_test(lab):
    from scipy import stats

    _, ours = sleep_table(lab, lambda drug, patient: patient + 100 * (drug == "b"))
    assert ours["p"] == pytest.approx(stats.ttest_ind(SLEEP["b"], SLEEP["a"], equal_var=False).pvalue)
    assert (
        lab.cells("--versus", "drug=a", "--digits", 3)[2][2] == "+1.580 [-0.205, 3.365], p=0.079 (unpaired)"
    )


@pytest.mark.slow
def test_each_row_is_compared_with_its_own_baseline_over_the_seeds_that_both_have(lab):
    for size, method, values in [
        (1, "a", [1, 2]),
        (1, "b", [2, 3, 90]),
        (2, "a", [5]),
        (2, "b", [9]),
        (3, "b", [1]),
    ]:
        for seed, value in enumerate(values):
            lab.add({"size": size, "method": method, "seed": seed}, [{"score": value}])
    differences = [row[3] for row in lab.cells("--versus", "method=a")[1:]]
    assert differences == ["-", "+1 [1, 1], p\\<0.001 (2 pairs)", "-", "+4", "-"]
    assert "no baseline has the size of run 8" in lab("table", "--versus", "method=a").stderr


def test_a_pivot_in_booktabs_has_the_best_in_bold_and_the_runs_behind_each_cell(lab):
    scores = {("base", "cifar"): [1, 3], ("base", "mnist"): [7, 9], ("a_&_b", "cifar"): [4, 6]}
    for (method, data), values in (scores | {("a_&_b", "mnist"): [20, math.nan]}).items():
        for seed, value in enumerate(values):
            lab.add({"method": method, "data": data, "root": f"/sets/{data}", "seed": seed}, [{"acc": value}])
    assert lab("table", "--pivot", "data", "--latex", "--digits", 1).stdout.splitlines()[1:] == [
        "% acc by data. Last values; mean ± sample standard deviation over 2 runs. Best is highest for acc.",
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"method & cifar & mnist \\",
        r"\midrule",
        "% runs cifar: 5, 6; mnist: 7",
        r"a\_\&\_b & \textbf{5.0 $\pm$ 1.4} & 20.0 (n=1, 1 diverged) \\",
        "% runs cifar: 1, 2; mnist: 3, 4",
        r"base & 2.0 $\pm$ 1.4 & \textbf{8.0 $\pm$ 1.4} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert lab.cells("--pivot", "data", "--runs")[2][-1] == "cifar: 1, 2; mnist: 3, 4"
    row = next(csv.DictReader(io.StringIO(lab("table", "--pivot", "data", "--csv").stdout)))
    assert (row["mnist mean"], row["mnist runs"], row["diverged seeds"]) == ("20.0", "7", "seed 1")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--at first", "last, best or best:METRIC"),
        ("--at best:los", "Did you mean 'loss'?"),
        ("--goal loss=up", "METRIC=max"),
        ("--pivot methd", "Did you mean 'method'?"),
        ("--versus method", "KEY=VALUE"),
        ("--versus method=c", "The values of method are a"),
        ("--confidence 95", "between 0 and 1"),
    ],
)
def test_a_wrong_request_names_its_fault(lab, words, reason):
    lab.add({"method": "a"}, [{"loss": 1}])
    with pytest.raises(UserError, match=reason):
        lab("table", *words.split())


def test_listings_and_plain_tables_import_neither_scipy_nor_numpy():
    check = (
        "import sys, runyard.cli.ls, runyard.cli.table; sys.exit(bool({'scipy', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_results_come_before_timings_and_gauges_where_only_a_few_metrics_are_shown(lab):
    row = {"epoch": 3, "lr": 5, "ms/batch": 9, "step_time": 2, "loss": 8, "valid/loss": 6, "time_loss": 1}
    run = lab.add({}, [{**row, "test/loss": 7}]).run
    assert lab.cells()[0][-6:-2] == ["valid/loss", "loss", "time_loss", "test/loss"]
    assert ending(summarize(run)).endswith(": valid/loss=6 loss=8 time_loss=1 test/loss=7")


@pytest.mark.parametrize(("key", "rows"), [("random_state", 1), ("seed_everything", 1), ("num_seeds", 2)])
def test_a_seed_is_known_by_its_usual_names_and_a_count_of_seeds_is_none(lab, key, rows):
    for value in (3, 10):
        lab.add({key: value}, [{"loss": value}])
    assert len(lab.cells()) == 1 + rows


@pytest.mark.parametrize(("seeds", "status"), [((3, 4), "done"), ((1, 2), "failed")])
def test_experiments_keep_their_rows_if_their_seeds_differ_or_failed(lab, seeds, status):
    for seed in (1, 2):
        lab.add({"exp_name": "base", "seed": seed}, [{"loss": 1}])
    for seed in seeds:
        lab.add({"exp_name": "ours", "seed": seed}, [{"loss": 2}], status=status)
    assert [row[0] for row in lab.cells()] == ["exp_name", "base", "ours"]


def test_rows_can_be_named_by_a_whole_section_of_settings(lab):
    for rate in (1, 2):
        lab.add({"optim": {"lr": rate}}, [{"loss": rate}])
    assert [row["settings"] for row in lab.json("table", "--by", "optim")] == [
        {"optim": {"lr": rate}} for rate in (1, 2)
    ]


def test_a_test_metric_under_another_name_does_not_pick_its_own_step(lab):
    lab.add({}, [{"testing_acc": 0.5, "val_loss": 1}, {"testing_acc": 0.9, "val_loss": 2}])
    assert lab.cells("-m", "testing_acc", "--at", "best")[1][0] == "0.5"


@pytest.mark.parametrize("option", ["--by", "--pivot"])
@pytest.mark.parametrize("key", ["status", "acc"])
def test_only_settings_group_runs(lab, option, key):
    for x in (1, 2):
        lab.add({"x": x}, [{"acc": x / 10}])
    with pytest.raises(UserError, match=f"'{key}' is not a setting"):
        lab("table", option, key)


def test_greek_letters_become_latex_that_pdflatex_takes(lab):
    for method in ("β-VAE", "Δλ≤1"):
        lab.add({"method": method}, [{"acc": 0.5}])
    printed = lab("table", "--latex").stdout
    assert r"$\beta$-VAE &" in printed and r"$\Delta$$\lambda$$\leq$1 &" in printed

"""The terminal, the page's API and the report give the same results, which a plain recount confirms."""

import json
import math
import random
import re
import statistics

import pytest

from runyard.store.reported import write_reported
from runyard.ui.app import create_app
from runyard.ui.reader import Reader

from support.results import Lab

SIGNS = {"val/acc": -1, "val/loss": 1, "fitness": None}


def random_trials(draw):
    def value():
        return draw.choice([math.nan, math.inf, *range(12), draw.random()])

    def rows():
        return [{name: value() for name in SIGNS if draw.random() < 0.7} for _ in range(draw.randrange(5))]

    statuses = ["done"] * 5 + ["failed", "stopped", "cancelled"]
    trials = [({"lr": 0, "seed": 0}, [dict.fromkeys(SIGNS, 5)], "done")]
    for lr in range(1, 4):
        trials += [
            ({"lr": lr, "seed": seed}, rows(), draw.choice(statuses)) for seed in range(draw.randint(1, 4))
        ]
    return trials


def recount(trials, metric, best):
    """By `lr`, the finished runs' values by number and how many diverged. Then the unstable `lr`s."""
    values, diverged, unstable = {}, {}, set()
    is_uneven = False  # a finished run has the metric, but not at its best step
    for number, (config, rows, status) in enumerate(trials, start=1):
        taken = last = {name: value for row in rows for name, value in row.items()}
        if best:
            finite = [row for row in rows if math.isfinite(row.get(best, math.nan))]
            taken = min(finite, key=lambda row: SIGNS[best] * row[best], default={})
        is_uneven |= status == "done" and bool(taken) and metric in last and metric not in taken
        own = values.setdefault(config["lr"], {})
        if status == "done" and math.isfinite(taken.get(metric, math.nan)):
            own[number] = taken[metric]
        is_broken = not all(math.isfinite(last.get(name, 0)) for name in (metric, "val/loss"))
        diverged[config["lr"]] = diverged.get(config["lr"], 0) + (is_broken and status in ("done", "stopped"))
        if status == "failed" and not math.isfinite(last.get("val/loss", 0)):
            unstable.add(config["lr"])
    values = {lr: {} if is_uneven else own for lr, own in values.items()}
    return values, diverged, unstable | {lr for lr, count in diverged.items() if count}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_terminal_page_and_report_agree_on_a_random_home(tmp_path, seed):
    draw, lab = random.Random(seed), Lab(tmp_path)
    trials, metric, best = (
        random_trials(draw),
        draw.choice(list(SIGNS)),
        draw.choice([None, "val/acc", "val/loss"]),
    )
    at = f"best:{best}" if best else "last"
    is_sweeps_own = draw.random() < 0.5
    lab.sweep(trials, metric=metric, at=at if is_sweeps_own else "last")
    option, query = ([], {}) if is_sweeps_own else (["--at", at], {"at": at})
    client = create_app(Reader(lab.home), "token").test_client()

    def page(path, **more):
        return client.get(f"/api/{path}", query_string={"token": "token", **query, **more})

    lab("report", "s1", "-m", metric, "-o", tmp_path / "report.html", *option)
    report = json.loads(
        re.search(r'<script id="data".*?>(.*?)</script>', (tmp_path / "report.html").read_text())[1]
    )
    values, diverged, unstable = recount(trials, metric, best)
    means = {lr: statistics.fmean(own.values()) for lr, own in values.items() if own}

    table = lab.json("table", "s1", "-m", metric, *option)
    cells = {row["settings"]["lr"]: row["metrics"][metric] for row in table}
    assert {lr: cell["runs"] for lr, cell in cells.items()} == {lr: list(own) for lr, own in values.items()}
    assert {lr: cell["mean"] for lr, cell in cells.items() if cell["count"]} == means
    assert {row["settings"]["lr"]: len(row["diverged"]) for row in table} == diverged
    for suffix, style in (("csv", "csv"), ("md", "markdown"), ("tex", "latex")):
        printed = lab("table", "s1", "-m", metric, "--format", style, *option).stdout_bytes
        assert page(f"table.{suffix}", runs="s1", metric=metric).data == printed

    ranking = page("sweeps/1").json
    assert report["sweeps"] == [ranking]
    heading, rows = lab.ranking("s1", *option)
    groups = {group["settings"][0]: group for group in ranking["groups"]}
    assert heading.endswith(ranking["caption"]) and [int(row[1]) for row in rows] == list(groups)
    assert {lr: groups[lr]["result"]["mean"] for lr in means} == means
    assert {lr: group["counts"].get("diverged", 0) for lr, group in groups.items()} == diverged
    bold = [lr for lr, cell in cells.items() if cell["best"]]
    if SIGNS[metric] is None or not means:
        assert (bold, {row[0] for row in rows}) == ([], {"-"})
    else:
        sound = sorted((lr for lr in means if lr not in unstable), key=lambda lr: SIGNS[metric] * means[lr])
        assert list(groups)[: len(sound)] == sound and sound[0] in bold

    listed = [run["metrics"].get(metric) for run in lab.json("ls", "s1", *option)]
    assert all(listed[number - 1] == value for own in values.values() for number, value in own.items())
    for shown in (page("runs", q="s1", order="asc", column=f"metrics.{metric}").json, report["table"]):
        assert [None if row["cells"][0] == "NaN" else row["cells"][0] for row in shown["rows"]] == listed


def test_curves_average_the_runs_that_a_table_does(tmp_path):
    lab = Lab(tmp_path)
    for width in (8, 16):
        for seed in (1, 2):
            write_reported(lab.add({"seed": seed}, [{"loss": width}]), {"width": width})
    client = create_app(Reader(lab.home), "token").test_client()
    legend = client.get("/api/curves?token=token&runs=1-4&seeds").json["legend"]
    assert [entry["runs"] for entry in legend] == [row["runs"] for row in lab.json("table")]
    assert [entry["label"] for entry in legend] == ["width=8 (mean of 2)", "width=16 (mean of 2)"]


def test_the_pages_table_shows_a_seed_that_diverged_in_any_of_its_metrics(tmp_path):
    lab = Lab(tmp_path)
    for seed, value in enumerate([1, math.nan]):
        lab.add({"seed": seed}, [{"acc": 1, "bleu": value}])
    client = create_app(Reader(lab.home), "token").test_client()
    (row,) = client.get("/api/table?token=token&runs=1-2").json["rows"]
    assert row["counts"] == {"done": 1, "diverged": 1}

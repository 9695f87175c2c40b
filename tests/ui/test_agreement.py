"""The terminal, the page's API and the report give the same results, which a plain recount confirms."""

import json
import math
import random
import re
import statistics

import pytest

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
    """For each `lr`: the finished runs' values by run number, and how many runs diverged."""
    values, diverged = {}, {}
    for number, (config, rows, status) in enumerate(trials, start=1):
        taken = last = {name: value for row in rows for name, value in row.items()}
        if best:
            finite = [row for row in rows if math.isfinite(row.get(best, math.nan))]
            taken = min(finite, key=lambda row: SIGNS[best] * row[best], default={})
        own = values.setdefault(config["lr"], {})
        if status == "done" and math.isfinite(taken.get(metric, math.nan)):
            own[number] = taken[metric]
        is_broken = not all(math.isfinite(last.get(name, 0)) for name in (metric, "val/loss"))
        diverged[config["lr"]] = diverged.get(config["lr"], 0) + (is_broken and status in ("done", "stopped"))
    return values, diverged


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
    values, diverged = recount(trials, metric, best)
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
    if SIGNS[metric] is None:
        assert (bold, {row[0] for row in rows}) == ([], {"-"})
    else:
        sound = sorted((lr for lr in means if not diverged[lr]), key=lambda lr: SIGNS[metric] * means[lr])
        assert list(groups)[: len(sound)] == sound and sound[0] in bold

    listed = [run["metrics"].get(metric) for run in lab.json("ls", "s1", *option)]
    assert all(listed[number - 1] == value for own in values.values() for number, value in own.items())
    for shown in (page("runs", q="s1", order="asc", column=f"metrics.{metric}").json, report["table"]):
        assert [None if row["cells"][0] == "NaN" else row["cells"][0] for row in shown["rows"]] == listed

"""Metrics from unchanged scripts, and the small API for scripts that want more."""

import subprocess
import sys

import pandas as pd
import pytest

import runyard as api
from runyard.launch.supervisor.scraper import Scraper
from runyard.store.metrics import attempt_rows
from runyard.store.run import Attempt, Run


def scrape(tmp_path, text, patterns=()):
    attempt = Attempt(Run(tmp_path / "1"), 1)
    attempt.path.mkdir(parents=True)
    scraper = Scraper(attempt, list(patterns), 1)
    for start in range(0, len(text), 7):
        scraper.feed(text[start : start + 7].encode())
    scraper.finish(print)
    return list(attempt_rows(attempt))


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (
            "step=10 loss=0.5, val/acc=91.5% lr = 3e-4",
            [{"step": 10, "loss": 0.5, "val/acc": 91.5, "lr": 0.0003}],
        ),
        ('{"step": 2, "valid": {"loss": 1}, "name": "x", "ok": true}', [{"step": 2, "valid.loss": 1}]),
        ("{'loss': 1.5, 'epoch': 0.25}", [{"step": 1, "loss": 1.5, "epoch": 0.25}]),
        ("a=1\nb=2\na=3\n", [{"step": 1, "a": 1}, {"step": 1, "b": 2}, {"step": 2, "a": 3}]),
        ("epoch=0 a=1\nepoch=1 a=nan", [{"step": 0, "epoch": 0, "a": 1}, {"step": 1, "epoch": 1, "a": None}]),
        ("step=50 a=1\nepoch=1 b=2", [{"step": 50, "a": 1}, {"step": 50, "epoch": 1, "b": 2}]),
        (
            "epoch=1 iter=5 a=1\nepoch=2 iter=0 a=2",
            [{"step": 5, "epoch": 1, "a": 1}, {"step": 6, "epoch": 2, "a": 2}],
        ),
        (
            " 10%|# | [00:01, \x1b[32mloss=2\x1b[0m]\r 20%|## | [00:02, loss=1]",
            [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}],
        ),
        ("Namespace(epoch=100, a=1)\nepoch=1 a=2 n=1,234", [{"step": 1, "epoch": 1, "a": 2}]),
        (
            "a=1\na=2\nepoch=1 a=3",
            [{"step": 1, "a": 1}, {"step": 2, "a": 2}, {"step": 3, "epoch": 1, "a": 3}],
        ),
        ("[rank1]:[W1225 10:00:01.5 socket.cpp:209] [c10d] The hostname cannot be retrieved. err=-3", []),
        (
            "[1,1]<stdout>:a=9[1,0]<stdout>:a=[1,1]<stdout>: b=9\n"
            "[1,0]<stdout>:1[1,0]<stdout>:\n[2]<stdout>:a=8\n",
            [{"step": 1, "a": 1}],
        ),
        ("--lr=0.1 version=1.2.3 size=7B ck/epoch=9-step=80.pt http://x/?id=3 a==1 {oops", []),
        ('Traceback (most recent call last):\n  File "t.py"\n    f(x=1)\nError\n', []),
    ],
)
def test_printed_metrics(tmp_path, text, rows):
    assert scrape(tmp_path, text) == rows


@pytest.mark.slow
def test_a_pattern_in_the_job_file(runyard):
    runyard.write(
        "job.yaml",
        r"""
        command: 'echo "Iter 7: held-out loss is 1.25"'
        metrics: ['Iter (?P<step>\d+): held-out loss is (?P<valid__loss>\S+)']
        """,
    )
    runyard("run", "job.yaml")
    assert runyard.json("metrics", "1") == [{"step": 7, "valid/loss": 1.25}]


def test_a_metrics_file_has_the_last_word(runyard):
    script = (
        """echo step=9 loss=2; echo '{"loss": 1, "test": {"f1": 0.5}}' > "$RUNYARD_OUTPUT/metrics.json" """
    )
    assert runyard.json("run", "--", "sh", "-c", script)[0]["metrics"] == {
        "step": 9,
        "loss": 1,
        "test.f1": 0.5,
    }


@pytest.mark.slow
def test_tensorboard_events(runyard):
    runyard.write(
        "train.py",
        """
        import os
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter(os.environ["RUNYARD_OUTPUT"] + "/tb") as writer:
            for step in (0, 300):
                writer.add_scalar("train/loss", 0.1 + step, step)
                writer.add_scalar("new", 0.25, step, new_style=True)
                writer.add_scalar("double", 1 / 3, step, new_style=True, double_precision=True)
                writer.add_text("words", "no number", step)
        """,
    )
    runyard("run", "--", "python", "train.py")
    assert runyard.json("metrics", "1") == [
        {"step": step, "train/loss": 0.1 + step, "new": 0.25, "double": 1 / 3} for step in (0, 300)
    ]


SCRIPT = """
    import sys, numpy, runyard
    config = runyard.config({"lr": 1, "depth": 2})
    for step in (10, 20):
        runyard.log({"loss": numpy.float32(config["lr"] * step)}, step=step)
    runyard.log(depth=config["depth"], broken=float("nan"))
    print(runyard.output_dir(), runyard.should_stop(), "torch" in sys.modules)
"""


@pytest.mark.slow
def test_the_api_inside_a_run_and_in_a_notebook(runyard):
    runyard.write("train.py", SCRIPT)
    runyard.write("job.yaml", "command: python train.py\nsweep: {parameters: {lr: [0.5, 2]}}")
    runyard("run", "job.yaml")
    assert runyard("logs", "1").stdout == f"{runyard.home}/1/output False False\n"
    assert runyard.json("metrics", "1") == [
        {"step": 10, "loss": 5},
        {"step": 20, "loss": 10, "depth": 2, "broken": None},
    ]
    runs = api.runs(home=runyard.home)
    assert pd.DataFrame(runs)[["id", "status", "lr", "loss"]].values.tolist() == [
        [1, "done", 0.5, 10],
        [2, "done", 2, 40],
    ]
    assert pd.DataFrame(runs.history()).pivot(index="step", columns="id", values="loss").values.tolist() == [
        [5, 20],
        [10, 40],
    ]
    assert api.runs("s1", home=runyard.home) == runs


def test_the_api_is_harmless_outside_a_run(runyard):
    script = runyard.write("train.py", SCRIPT)
    result = subprocess.run(
        [sys.executable, script], cwd=runyard.project, env=runyard.env, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == (f"{runyard.project} False False\n", "")
    assert list(runyard.project.iterdir()) == [script] and not runyard.home.exists()

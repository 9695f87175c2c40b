"""The native job file and overrides, through the command line."""

import json
import subprocess
import sys

import pytest

from support.cases import mostly_slow

ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


@pytest.mark.slow
def test_exponent_form_is_a_number_in_a_file_a_sweep_and_an_override(runyard):
    runyard.write("job.yaml", "recipe: gpt2\nconfig: {optim: {lr: 3e-4}}\n")
    runyard.write("sweep.yaml", "recipe: gpt2\nsweep: {parameters: {optim.lr: [3e-4]}}\n")
    for words in (["job.yaml"], ["sweep.yaml"], ["gpt2-tiny", "optim.lr=3e-4"]):
        (job,) = runyard.json("plan", *words)
        assert job["config"]["optim"]["lr"] == 0.0003


@pytest.mark.slow
def test_a_quoted_number_stays_text_and_a_command_gets_the_spelling(runyard):
    runyard.write(
        "job.yaml", 'command: [echo, "{a}", "{b}", "{c}", "{d}"]\nconfig: {a: 3e-4, b: "3e-4", c: 1.10, d: 0}'
    )
    (run,) = runyard.json("run", "job.yaml", 'd="3e-4"')
    assert run["config"] == {"a": 0.0003, "b": "3e-4", "c": 1.1, "d": "3e-4"}
    assert runyard("logs", "1").stdout == "3e-4 3e-4 1.10 3e-4\n"
    assert runyard("fork", "1", "d=007").stdout == "3e-4 3e-4 1.10 007\n"


@pytest.mark.slow
@pytest.mark.parametrize("value", ["ck/epoch=9-step=80.pt", "a#b%c@d"])
def test_an_override_arrives_unchanged_as_one_argument(runyard, value):
    printed = runyard("run", f"path={value}", "--", "python", "-c", ECHO, "--path", "x").stdout
    assert json.loads(printed) == ["--path", value]
    assert runyard.json("plan", "gpt2-tiny", f"data.train={value}")[0]["config"]["data"]["train"] == str(
        runyard.project / value
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    mostly_slow(
        [
            ("recipe: gpt2\nconfig:\n  optim:\n    lrr: 1\n", ["job.yaml:4", "optim.lrr", "'optim.lr'"]),
            ("recipe: gpt2\nconfig:\n  lr: 1\n", ["job.yaml:3", "'optim.lr'"]),
            ("recipe: gpt2\nresource: {cpus: 1}\n", ["job.yaml:2", "resources"]),
            (
                "recipe: gpt2\nconfig:\n  train: {steps: many}\n",
                ["job.yaml:3", "train.steps", "integer", "many"],
            ),
            ("recipe: gpt2\nconfig:\n  train: {steps: true}\n", ["job.yaml:3", "train.steps", "true"]),
            ("recipe: gtp2\n", ["job.yaml:1", "'gpt2'"]),
            ("recipe: gpt2\ncommand: ls\n", ["recipe", "command", "not both"]),
            ("command: ls\ncommand: pwd\n", ["job.yaml:2", "line 1"]),
            ("command: ls\nresources: {time: soon}\n", ["job.yaml:2", "soon", "duration"]),
            ("command: ls\nresources: {memory: 16}\n", ["job.yaml:2", "16G"]),
            ("command: train --lr {lrr}\nconfig: {lr: 1}\n", ["job.yaml:1", "{lrr}", "'lr'"]),
            ("command: ls\nname: a{seed}\n", ["job.yaml:2", "{seed}"]),
            ("command: ls\nmetrics: ['loss (']\n", ["job.yaml:2", "regular expression"]),
            ("command: ls\nsweep:\n  parameters:\n    a: {low: 2, high: 1}\n", ["job.yaml:4", "below"]),
            ("command: ls\nsweep:\n  parameters:\n    a: {low: 0.1, high: 1}\n", ["continuous", "random"]),
            (
                "command: ls\nsweep:\n  method: bayes\n  parameters: {a: [1]}\n",
                ["job.yaml:2", "sweep.metric"],
            ),
            ("command: [ls\n", ["job.yaml:", "YAML"]),
            ("", ["job.yaml", "empty"]),
        ],
        quick=3,
    ),
)
def test_a_wrong_file_gets_one_message_and_makes_no_run(runyard, text, expected):
    runyard.write("job.yaml", text)
    message = runyard.refuses("run", "job.yaml")
    assert [part for part in expected if part not in message] == [], message
    assert len(message.splitlines()) == 1


@pytest.mark.slow
def test_a_missing_file_and_a_wrong_override_are_named(runyard):
    assert "'gpt2-tiny'" in runyard.refuses("run", "gpt2-tinny")
    assert "command line: unknown key 'train.step'. Did you mean 'train.steps'?" in runyard.refuses(
        "run", "gpt2-tiny", "train.step=1"
    )
    assert "KEY=VALUE" in runyard.refuses("run", "gpt2-tiny", "book.txt")


def test_paths_are_relative_to_where_they_were_written(runyard):
    runyard.write("jobs/job.yaml", "recipe: gpt2\nconfig: {data: {train: a.txt}}\n")
    data = runyard.json("plan", "jobs/job.yaml", "data.valid=b.txt")[0]["config"]["data"]
    assert (data["train"], data["valid"]) == (
        str(runyard.project / "jobs/a.txt"),
        str(runyard.project / "b.txt"),
    )


def test_one_length_replaces_the_other(runyard):
    train = runyard.json("plan", "gpt2-tiny", "train.epochs=2")[0]["config"]["train"]
    assert (train["steps"], train["epochs"]) == (None, 2)


def test_jobs_of_one_file_share_its_other_keys(runyard):
    runyard.write(
        "job.yaml", "env: {A: 1}\njobs:\n- {name: a, command: x}\n- {name: b, command: y, env: {B: true}}\n"
    )
    planned = runyard.json("plan", "job.yaml", "resources.time=1h30m")
    assert [(job["name"], job["env"]) for job in planned] == [
        ("a", {"A": "1"}),
        ("b", {"A": "1", "B": "true"}),
    ]
    assert {job["resources"]["time"] for job in planned} == {5400}
    assert not runyard.home.exists()


@pytest.mark.slow
def test_an_override_goes_to_the_jobs_that_have_its_key(runyard):
    runyard.write("job.yaml", "jobs:\n- {command: prepare}\n- {command: 'train {lr}', config: {lr: 1}}\n")
    assert [job["command"] for job in runyard.json("plan", "job.yaml", "lr=2")] == ["prepare", "train 2"]
    assert "cannot reach" in runyard.refuses("plan", "job.yaml", "rate=2")


@pytest.mark.slow
def test_init_copies_an_example_that_plans_alike_and_overwrites_nothing(runyard):
    runyard("init", "gpt2-tiny")
    assert runyard.json("plan", "gpt2-tiny.yaml") == runyard.json("plan", "gpt2-tiny")
    assert "already exists" in runyard.refuses("init", "gpt2-tiny")


@pytest.mark.parametrize(
    "words", [["--help"], ["plan", "gpt2-tiny"], ["ls"], ["sample", "--help"], ["run", "--", "true"]]
)
def test_commands_that_do_not_compute_leave_torch_alone(runyard, words):
    command = [sys.executable, "-X", "importtime", "-m", "runyard", *words]
    result = subprocess.run(
        command, env=runyard.env, cwd=runyard.project, capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "optuna"}

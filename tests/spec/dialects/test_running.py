"""Small files of each format, run through the command line."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import Runyard, wait_until

MOUNTED = """
    tasks:
      - name: look
        command:
          - sh
          - -ec
          - |
            id -u > /runyard-test/out/user
            (cd /mnt/runyard-test/books; cat a.txt deep/b.txt /etc/runyard-test.txt) > /runyard-test/out/seen
            test "$(cat /runyard-test/key)" = "$(echo MADE-UP-VALUE-123 | tr A-Z a-z)"
            if touch /mnt/runyard-test/books/new || touch /runyard-test-new; then exit 9; fi
            echo written > /runyard-test/shared/new
            touch here /dev/null
        datasets:
          - {mountPath: /mnt/runyard-test/books, source: {beaker: team/books}, subPath: inner}
          - {mountPath: /mnt/runyard-test/books/deep/b.txt, source: {beaker: team/b}}
          - {mountPath: /etc/runyard-test.txt, source: {beaker: team/b}}
          - {mountPath: /runyard-test/key, source: {secret: PLAIN_NAME}}
          - {mountPath: /runyard-test/shared, source: {weka: shared}}
        result: {path: /runyard-test/out}
"""


def output(runyard, run, name):
    return (Path(runyard.json("show", run)["path"]) / "output" / name).read_text()


def check_mounts(runyard, uid, before_running=lambda: None, **options):
    runyard.write("job.yml", MOUNTED)
    for name, text in (("books/inner/a.txt", "a\n"), ("b.txt", "b\n"), ("shared/old", "")):
        runyard.write(name, text)
    before_running()
    mounts = (
        "--mount",
        "team/books=books",
        "--mount",
        "team/b=b.txt",
        "--mount",
        "/runyard-test/shared=shared",
    )
    runyard("run", "job.yml", *mounts, env={"PLAIN_NAME": "made-up-value-123"}, **options)
    [folder] = runyard.run_folders()
    assert [(folder / "output" / name).read_text() for name in ("user", "seen")] == [f"{uid}\n", "a\nb\nb\n"]
    assert (runyard.project / "shared/new").read_text() == "written\n"
    assert os.listdir(runyard.project / "books/inner") == ["a.txt"]
    assert not any(map(os.path.exists, ("/runyard-test", "/mnt/runyard-test", "/etc/runyard-test.txt")))
    assert not [
        path for path in runyard.home.rglob("*") if path.is_file() and b"made-up-value" in path.read_bytes()
    ]


@pytest.mark.slow
def test_mounts(runyard):
    check_mounts(runyard, os.getuid())


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="test_mounts already runs as an ordinary user")
def test_mounts_for_an_ordinary_user():
    nobody = pwd.getpwnam("nobody")
    as_nobody = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    search_path = os.pathsep.join([str(Path(__file__).parents[3] / "src"), *filter(None, sys.path)])
    # The tests' own interpreter may be in root's home.
    candidates = (sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info))
    usable = (one for one in candidates if subprocess.run(["test", "-x", one], **as_nobody).returncode == 0)
    if (python := next(usable, None)) is None:
        pytest.skip("no Python of this version that an ordinary user can run")
    with tempfile.TemporaryDirectory() as folder:
        runyard = Runyard(Path(folder), Path(folder, "cache"))
        runyard.command = lambda *arguments: [python, "-P", "-m", "runyard", *arguments]
        runyard.env |= {"HOME": folder, "PYTHONPATH": search_path, "PATH": os.defpath}
        try:
            give = ["chown", "-R", "nobody", folder]
            check_mounts(runyard, nobody.pw_uid, lambda: subprocess.run(give, check=True), **as_nobody)
        finally:
            runyard.close()


@pytest.mark.slow
def test_without_bubblewrap_the_error_says_what_to_install(runyard):
    runyard.write("job.yml", "tasks: [{command: [/bin/true], result: {path: /output}}]")
    bare = {"PATH": str(runyard.project)}
    assert "apt install bubblewrap" in runyard.refuses("run", "job.yml", env=bare)
    assert "apt install bubblewrap" in runyard("plan", "job.yml", env=bare).stderr


@pytest.mark.slow
def test_a_mounted_job_gets_its_time_to_save(runyard):
    runyard.write(
        "job.yaml",
        """
        command: |
          trap 'sleep 0.5; echo saved > /output/state; exit' TERM
          touch /output/up
          while :; do sleep 0.1; done
        mounts: {/output: {output: true}}
        """,
    )
    runyard("run", "job.yaml", "--detach")
    wait_until((runyard.run_folders()[0] / "output/up").exists)
    runyard("cancel", "1")
    wait_until(lambda: runyard.statuses() == ["cancelled"])
    assert output(runyard, "1", "state") == "saved\n"


@pytest.mark.slow
def test_a_beaker_fan_in_reads_its_parents_results(runyard):
    counts = [
        {
            "name": name,
            "command": ["sh", "-c", "wc -w < /input/text > /output/words"],
            "datasets": [{"mountPath": "/input/text", "source": {"beaker": f"team/{name}"}}],
            "result": {"path": "/output"},
        }
        for name in ("one", "two")
    ]
    add = {
        "name": "add",
        "command": [
            "sh",
            "-c",
            'echo "{\\"total\\": $(($(cat /a/words) + $(cat /b)))}" > /output/metrics.json',
        ],
        "datasets": [
            {"mountPath": "/a", "source": {"result": "one"}},
            {"mountPath": "/b", "source": {"result": "two"}, "subPath": "words"},
        ],
        "result": {"path": "/output"},
    }
    runyard.write("beaker.json", json.dumps({"version": "v2", "tasks": [add, *counts]}))
    runyard.write("one.txt", "a b c")
    runyard.write("two.txt", "d e")
    assert "--mount team/two=LOCAL" in runyard.refuses("run", "beaker.json", "--mount", "team/one=one.txt")
    runyard("run", "beaker.json", "--mount", "team/one=one.txt", "--mount", "team/two=two.txt")
    assert runyard.json("show", "add")["metrics"]["total"] == 5


@pytest.mark.slow
def test_a_philly_search_and_a_fork_of_it(runyard):
    runyard.write(
        "code/src/work.sh", 'echo "$STAGE $1 $(cat /mnt/_default/a.txt) $AMLT_JOB_NAME" > "$2/seen"'
    )
    runyard.write("blob/a.txt", "stored")
    runyard.write(
        "philly.yaml",
        """
        auth: {vc: somewhere}
        environment: {setup: [export STAGE=ready]}
        storage: {_default: {container_name: blob, mount_path: /mnt/_default}}
        code: {local_dir: $CONFIG_DIR/code}
        search:
          job_template:
            name: b{beta:.2f}
            sku: G4
            command: [cd src, "sh work.sh {beta} $$PT_OUTPUT_DIR"]
          type: grid
          params: [{name: beta, spec: discrete, values: "np.arange(1, 3) / 2"}]
        """,
    )
    runyard("run", "philly.yaml", "--mount", "/mnt/_default=blob", "resources.gpus=0")
    runyard("fork", "1", "beta=7")
    seen = [output(runyard, run, "seen") for run in "123"]
    assert seen == [f"ready {beta} stored b{float(beta):.2f}\n" for beta in ("0.5", "1.0", "7")]


@pytest.mark.slow
def test_a_failing_line_ends_an_amulet_job(runyard):
    runyard.write(
        "amlt.yaml",
        """
        jobs:
          - {name: plain, sku: C1, command: ["false", echo on]}
          - {name: chained, sku: C1, command: ["false && true", echo on]}
          - {name: loop, sku: C1, command: ["for n in 1 2; do", "true && echo $$n &", done, wait]}
        """,
    )
    runyard("run", "amlt.yaml", code=1)
    assert {run["name"]: run["status"] for run in runyard.json("ls")} == {
        "plain": "failed",
        "chained": "failed",
        "loop": "done",
    }


@pytest.mark.slow
def test_a_command_runs_once_for_each_chosen_config(runyard, samples):
    runyard.write("configs.yml", samples["graphcore"])
    line = "echo {config}; echo rate={learning_rate} replicas={replication_factor}"
    runyard(
        "run",
        "configs.yml",
        "--config",
        "large",
        "--config",
        "small",
        "learning_rate=0.5",
        "--",
        "sh",
        "-c",
        line,
    )
    runs = {run["name"]: (run["metrics"]["rate"], run["metrics"]["replicas"]) for run in runyard.json("ls")}
    assert runs == {"large": (0.5, 4), "small": (0.5, 1)}


@pytest.mark.slow
def test_switches_that_take_no_value(runyard):
    runyard.write(
        "train.py",
        """
        import argparse, os, sys
        parser = argparse.ArgumentParser()
        parser.add_argument("--augment", action="store_true")
        with open(os.environ["RUNYARD_OUTPUT"] + "/seen", "w") as file:
            print(parser.parse_args().augment, sys.argv[1:], file=file)
        """,
    )
    runyard.write(
        "sweep.yaml",
        """
        program: train.py
        method: grid
        parameters:
          augment: {values: [true, false]}
        command: ["${env}", "${interpreter}", "${program}", "${args_no_boolean_flags}"]
        """,
    )
    runyard("run", "sweep.yaml")
    assert runyard.statuses() == ["done", "done"]
    assert [output(runyard, run, "seen") for run in "12"] == ["True ['--augment']\n", "False []\n"]


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("unshare") is None, reason="the client is kept off the network with unshare")
def test_the_real_wandb_client_gets_its_config_and_reports_its_metric(runyard):
    runyard.write(
        "train.py",
        """
        import json, sys, wandb
        wandb.init(config={"rate": 1, "other": 2})
        assert json.load(open(sys.argv[1]))["rate"] == wandb.config.rate
        wandb.log({"val": {"loss": wandb.config.rate * wandb.config["net.width"] * wandb.config.other}})
        """,
    )
    runyard.write(
        "sweep.yaml",
        """
        method: bayes
        run_cap: 1
        metric: {name: val.loss}
        parameters: {rate: {values: [1e-5]}, net.width: {value: 3}}
        command: [unshare, --map-root-user, --net, python, train.py, "${args_json_file}"]
        """,
    )
    runyard("run", "sweep.yaml", env={"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": None})
    assert runyard.json("show", "1")["metrics"]["val.loss"] == pytest.approx(6e-5)


@pytest.mark.slow
def test_a_script_saved_on_windows_runs(runyard):
    (runyard.project / "go.sh").write_bytes(b'#!/bin/sh\r\nn=$1\r\necho "count=$n"\r\n')
    runyard("run", "go.sh", "--", "4")
    assert runyard.json("show", "1")["metrics"]["count"] == 4


@pytest.mark.slow
def test_the_native_form_plans_to_the_same_jobs_from_another_folder(runyard, tmp_path):
    runyard.write("a.txt", "text")
    runyard.write(
        "specs/job.yaml",
        "recipe: gpt2\nconfig: {data: {valid: v.txt}}\nsweep: {parameters: {data.test: [x, y]}}",
    )
    arguments = ("specs/job.yaml", "data.train=a.txt", "optim.lr=1e-4", "--sweep", "train.seed=1,2")
    (tmp_path / "native.yaml").write_text(runyard("plan", *arguments, "--as-yaml").stdout)
    assert runyard.json("plan", "native.yaml", cwd=tmp_path) == runyard.json("plan", *arguments)


def test_a_piped_file_starts_in_the_current_folder(runyard):
    said = runyard("plan", "/dev/stdin", "--as-yaml", input="tasks: [{command: [ls]}]").stdout
    assert f"directory: {runyard.project}\n" in said

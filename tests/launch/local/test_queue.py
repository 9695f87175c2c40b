"""The queue that separate `runyard run` calls share."""

import os
import signal

import pytest

from runyard.base.processes import ProcessId, usable_cpus
from runyard.launch.host.machine import Machine
from runyard.launch.local.reservations import Entry, grant

from support import wait_until


@pytest.mark.slow
def test_separate_calls_wait_for_each_others_cpus(runyard, board):
    runyard("run", "-d", f"resources.cpus={usable_cpus()}", "--", *board.command("a"))
    board.wait_for_starts(1)
    waiter = runyard.start("run", "resources.cpus=1", "--", *board.command("b"))
    assert "waiting for other runs" in waiter.stdout.readline()
    assert runyard.statuses() == ["running", "queued"]
    assert runyard("wait", "--timeout", "0.1", code=124)
    board.release()
    assert waiter.wait() == 0
    assert [start["OMP_NUM_THREADS"] for start in board.starts()] == [str(usable_cpus()), "1"]
    assert board.ends() == ["a", "b"]


@pytest.mark.slow
def test_fractions_share_a_gpu(runyard, board):
    gpus = {"CUDA_VISIBLE_DEVICES": "4,7"}
    runyard(
        "run",
        "-d",
        "--sweep",
        "name=a,b,c,d,e",
        "resources.gpus=0.5",
        "resources.cpus=0.1",
        "--",
        *board.command("a"),
        env=gpus,
    )
    given = {start["name"]: start["CUDA_VISIBLE_DEVICES"] for start in board.wait_for_starts(4)}
    assert given == {"a": "4", "b": "4", "c": "7", "d": "7"}
    assert runyard.statuses()[-1] == "queued"
    board.release("c")
    assert board.wait_for_starts(5)[-1]["CUDA_VISIBLE_DEVICES"] == "7"
    runyard("cancel", "s1")
    assert runyard.statuses() == ["cancelled", "cancelled", "done", "cancelled", "cancelled"]


@pytest.mark.slow
def test_commands_that_run_at_once_get_different_gpus_without_asking(runyard, board):
    runyard.env["CUDA_VISIBLE_DEVICES"] = "4,7"
    runyard("run", "-d", "--sweep", "name=a,b,c", "resources.cpus=0.1", "--", *board.command("a"))
    board.wait_for_starts(2)
    runyard("run", "-d", "resources.cpus=0.1", "--", *board.command("alone"))
    assert runyard.statuses()[2:] == ["queued", "queued"]
    board.release()
    runyard("wait")
    runyard("fork", "1", "name=fork")
    given = {start["name"]: start["CUDA_VISIBLE_DEVICES"] for start in board.starts()}
    assert [given[name] for name in ("a", "b", "alone", "fork")] == ["4", "7", "4,7", "4"]


def entry(cpus=1, gpus=0, memory=0, devices=None):
    return Entry(
        run="", attempt=1, owner=ProcessId.own(), cpus=cpus, gpus=gpus, memory=memory, devices=devices
    )


@pytest.mark.parametrize(
    ("others", "mine", "granted"),
    [
        ([entry(devices=[]), entry(cpus=4)], entry(), None),  # a large job is not starved by small ones
        ([entry(gpus=1, devices=["0"]), entry(gpus=2)], entry(gpus=1), None),
        ([entry(gpus=1, devices=["0"]), entry(gpus=2)], entry(), []),  # but one that wants no GPU passes it
        ([entry(memory=70, devices=[])], entry(memory=40), None),
        ([entry(gpus=0.25, devices=["1"])], entry(gpus=1), ["0"]),
        ([entry(cpus=0.1, devices=[])] * 39, entry(cpus=0.1), []),
    ],
)
def test_turns(others, mine, granted):
    assert grant(Machine(cpus=4, memory=100, gpus=("0", "1")), [*others, mine], mine) == granted


@pytest.mark.slow
def test_an_impossible_request_is_refused_with_the_override_that_fits(runyard):
    asks = ["resources.gpus=4", "resources.cpus=999", "resources.nodes=2"]
    message = runyard.refuses("run", *asks, "--", "true", env={"CUDA_VISIBLE_DEVICES": ""})
    fixes = message.partition("add: ")[2].split()
    assert fixes == ["resources.nodes=1", f"resources.cpus={usable_cpus()}", "resources.gpus=0"]
    runyard("run", *asks, *fixes, "--", "true")


@pytest.mark.slow
def test_a_detached_sweep_survives_its_terminal(runyard, board):
    launcher = runyard.start(
        "run", "-d", "--sweep", "name=a,b", "sweep.parallel=1", "--", *board.command("a")
    )
    assert launcher.communicate()[0].endswith("s1\n")
    board.wait_for_starts(1)
    with pytest.raises(ProcessLookupError):  # nothing is left in the terminal's group to hang up on
        os.killpg(launcher.pid, signal.SIGHUP)
    board.release()
    assert "sweep s1" in runyard("wait", "s1").stdout
    assert board.ends() == ["a", "b"]


@pytest.mark.slow
def test_an_interrupted_sweep_leaves_nothing_looking_queued(runyard, board):
    launcher = runyard.start("run", "--sweep", "name=a,b", "sweep.parallel=1", "--", *board.command("a"))
    board.wait_for_starts(1)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait() == 130
    assert runyard.statuses() == ["interrupted", "interrupted"]


@pytest.mark.slow
def test_sixteen_jobs_started_at_once_get_their_own_folders(runyard):
    launchers = [
        runyard.start("run", "--", "sh", "-c", 'echo "$1"; echo "$1" > "$RUNYARD_OUTPUT/n"', "sh", f"n={n}")
        for n in range(16)
    ]
    assert [launcher.wait() for launcher in launchers] == [0] * 16
    runs = runyard.json("ls")
    assert [run["id"] for run in runs] == list(range(1, 17))
    assert sorted(run["config"]["n"] for run in runs) == list(range(16))
    for run in runs:
        folder, own = runyard.home / str(run["id"]), f"n={run['config']['n']}\n"
        assert (folder / "output/n").read_text() == (folder / "attempt-1/log.txt").read_text() == own


@pytest.mark.slow
def test_needs_order_jobs_pass_outputs_and_spread_failure(runyard):
    runyard.write(
        "job.yaml",
        """
        jobs:
        - {name: report, command: cat "$RUNYARD_NEED_MAKE_DATA/x", needs: make-data}
        - {name: make-data, command: echo made > "$RUNYARD_OUTPUT/x"}
        - {name: broken, command: exit 3}
        - {name: doomed, command: echo ran, needs: [broken, report]}
        """,
    )
    runs = {run["name"]: run for run in runyard.json("run", "job.yaml", code=1)}
    assert runyard("logs", "report").stdout == "made\n"
    assert (runs["doomed"]["status"], runs["doomed"]["exit_code"]) == ("failed", None)
    assert "needs broken" in runs["doomed"]["reason"]


@pytest.mark.slow
def test_needs_that_cannot_be_met_are_refused(runyard):
    runyard.write("job.yaml", "jobs:\n- {name: a, command: x, needs: b}\n- {name: b, command: x, needs: a}")
    assert "need each other" in runyard.refuses("run", "job.yaml")
    assert "needs 'nobody'" in runyard.refuses("run", "needs=nobody", "--", "true")


@pytest.mark.slow
def test_a_job_that_starts_runs_does_not_wait_for_itself(runyard):
    runyard("run", f"resources.cpus={usable_cpus()}", "--", "sh", "-c", "runyard run -- echo inner")
    wait_until(lambda: runyard.statuses() == ["done", "done"])

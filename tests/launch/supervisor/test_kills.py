"""SIGKILL for the launcher, a supervisor and a job, in every combination."""

import contextlib
import itertools
import os
import signal
from collections import Counter

import pytest

from support import is_alive, wait_until

ROLES = ("launcher", "supervisor", "job")
COMBINATIONS = [set(chosen) for size in (1, 2, 3) for chosen in itertools.combinations(ROLES, size)]


@pytest.mark.slow
@pytest.mark.parametrize("victims", COMBINATIONS, ids=lambda victims: "+".join(sorted(victims)))
def test_each_status_is_true_nothing_runs_twice_and_resume_finishes_the_sweep(runyard, board, victims):
    board.release("a")
    launcher = runyard.start("run", "--sweep", "name=a,b,c,d", "sweep.parallel=1", "--", *board.command("a"))
    second = board.wait_for_starts(2)[1]
    pids = {"launcher": launcher.pid, "supervisor": second["supervisor"], "job": second["pid"]}
    for role in ROLES:
        if role in victims:
            with contextlib.suppress(ProcessLookupError):  # a job goes down with its supervisor
                os.kill(pids[role], signal.SIGKILL)

    expected = ["done", "lost" if "supervisor" in victims else "failed" if "job" in victims else "running"]
    expected += ["lost", "lost"] if "launcher" in victims else ["running", "queued"]
    wait_until(
        lambda: runyard.statuses() == expected and is_alive(second["pid"]) == (expected[1] == "running")
    )

    resumer = runyard.start("resume", "s1")
    assert "sweep s1" in next(line for line in resumer.stdout if "starts over" not in line)
    board.release()
    assert resumer.wait() == 0
    assert runyard.statuses() == ["done"] * 4
    assert sorted(board.ends()) == ["a", "b", "c", "d"]
    assert Counter(start["name"] for start in board.starts()) == {
        "a": 1,
        "b": 1 if victims == {"launcher"} else 2,
        "c": 1,
        "d": 1,
    }


@pytest.mark.slow
def test_a_killed_supervisor_leaves_no_process_even_in_another_session(runyard):
    launcher = runyard.start("run", "--", "sh", "-c", "setsid sleep 600 & echo pids $PPID $!; wait")
    supervisor, stray = map(
        int, next(line for line in launcher.stdout if line.startswith("pids")).split()[1:]
    )
    os.kill(supervisor, signal.SIGKILL)
    assert launcher.wait() == 1
    wait_until(lambda: not is_alive(stray))
    assert runyard.statuses() == ["lost"]


@pytest.mark.slow
def test_a_bayesian_sweep_keeps_its_history_across_a_killed_launcher(runyard):
    runyard.write(
        "job.yaml",
        """
        command: echo loss={x}; [ $RUNYARD_RUN_ID != 3 ] || kill -9 $(ps -o ppid= -p $PPID)
        sweep:
          method: bayes
          metric: loss
          max_trials: 5
          parallel: 1
          parameters: {x: {low: 0.0, high: 1.0}}
        """,
    )
    runyard("run", "job.yaml", code=-signal.SIGKILL)
    wait_until(lambda: runyard.statuses() == ["done"] * 3 + ["lost"] * 2)
    before = runyard.json("ls")
    assert ["x" in run["config"] for run in before] == [True] * 3 + [False] * 2
    after = runyard.json("resume", "s1")
    assert after[:3] == before[:3]
    # Each value depends on the results before it, so an unbroken sweep picks the same only if they were kept.
    unbroken = runyard.json("run", "job.yaml", "--again")
    assert [run["config"] for run in after] == [run["config"] for run in unbroken]
    assert [run["metrics"]["loss"] for run in after] == [run["config"]["x"] for run in after]

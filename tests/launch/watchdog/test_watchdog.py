"""Hangs: who is named, and what raises no alarm."""

import ctypes
import os
import shutil
import sys

import pytest
from launch.ranked import REDUCING, attempts_of, chattering, line_of, stretched
from train.training import tiny_job

from runyard.launch.host.exits import Verdict
from runyard.launch.host.interfaces import LOOPBACK
from runyard.launch.nodes.messages import Exit, Inspect, Inspection, Quiet, Stop
from runyard.launch.nodes.rendezvous import Node, Rendezvous
from runyard.launch.watchdog.judge import Judge
from runyard.spec.job import Job, Resources
from runyard.store.records import RankState

from support import is_alive, wait_until

PTRACE_SEIZE = 0x4206


@pytest.mark.slow
def test_the_sleeping_frozen_or_astray_rank_is_named_and_a_slow_one_is_not(runyard, tmp_path):
    runyard.write("train.py", REDUCING)
    command = chattering("python train.py sleep freeze broadcast slow", tmp_path)
    runyard("run", "resources.processes=3", "hang_timeout=4", "retries=3", "--", "sh", "-c", command)
    *hung, slow = attempts_of(runyard)
    assert slow.incident() is None and "sum 3.0" in slow.log_path.read_text()
    asleep, frozen, astray = incidents = [attempt.incident() for attempt in hung]
    for incident in incidents:
        assert (incident.kind, incident.suspects) == ("hang", [2]), incident
        assert [state.step for state in incident.ranks] == [5, 5, 5]
        assert [state.place.line for state in incident.ranks[:2]] == [line_of("reducing")] * 2
        assert not any(is_alive(state.pid) for state in incident.ranks)
    assert f"train.py:{line_of('asleep')} " in asleep.summary
    assert "rank 2 is frozen" in frozen.summary and frozen.ranks[2].place.file.endswith("train.py")
    assert "rank 2 is in broadcast" in astray.summary and astray.ranks[2].place.line == line_of("astray")


STALLING = """
    import os, time
    from runyard.recipes import recipe_class

    class Stalling(recipe_class("gpt2")):
        def batch(self, draw, model):
            if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], draw.step) == ("2", "0", 4):
                time.sleep(600)
            if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], draw.step) == ("1", "1", 5):
                next(model.blocks[0].parameters()).register_hook(lambda _: time.sleep(600))
            return super().batch(draw, model)

        def summarize(self, *arguments):
            time.sleep(float(os.environ["EVALUATION_SECONDS"]) * (os.environ["RANK"] == "0"))
            return super().summarize(*arguments)
"""


@pytest.mark.slow
def test_a_recipes_sleeping_rank_is_named_and_the_run_goes_on_from_its_checkpoint(runyard):
    runyard.write("stalling.py", STALLING)
    job = tiny_job(runyard, {"train.steps": 8, "train.checkpoint_every": 2, "model.width": 128})
    limit = stretched(4)
    settings = ["recipe=stalling:Stalling", "resources.processes=3", f"hang_timeout={limit}", "retries=2"]
    runyard("run", job, *settings, env={"EVALUATION_SECONDS": str(1.5 * limit)})
    hung, among_buckets, last = attempts_of(runyard)
    incident = hung.incident()
    assert (incident.suspects, [state.step for state in incident.ranks]) == ([2], [5, 5, 5])
    assert "stalling.py:7 in batch" in incident.summary and "waits in all_" in incident.evidence[0]
    assert all(state.place for state in incident.ranks)
    incident = among_buckets.incident()  # some of its gradients had left already
    assert incident.suspects == [1] and "waits in all_reduce" in incident.evidence[0]
    assert (last.training().start_step, last.incident()) == (4, None)


@pytest.mark.slow
def test_a_quiet_command_only_draws_a_warning_with_its_stack(runyard, tmp_path):
    gate = tmp_path / "gate"
    script = f"""
        import os, time
        print("ready"); open(os.environ["SILENCE"], "w")
        while not os.path.exists("{gate}"): time.sleep(0.1)
    """
    runyard.write("gated.py", script)
    command = chattering("python gated.py", tmp_path)
    runyard("run", "--detach", f"env.RUNYARD_QUIET={stretched(2)}", "--", "sh", "-c", command)
    log = runyard.home / "1/attempt-1/log.txt"
    wait_until(lambda: log.exists() and "gated.py:3" in log.read_text())
    gate.touch()
    runyard("wait", "1")
    assert log.read_text().count("warning: it printed and logged nothing") == 1
    assert f"at {runyard.project}/gated.py:3" in log.read_text()


@pytest.mark.slow
def test_a_command_that_only_writes_metrics_files_is_not_taken_for_hung(runyard):
    command = """
        for i in $(seq $0); do echo "{\\"loss\\": $i}" > "$RUNYARD_OUTPUT/metrics.json"; sleep 0.5; done
    """
    limit = stretched(10)
    writes = 2 * limit + 4  # which take longer than the limit
    runyard("run", f"hang_timeout={limit}", "--", "sh", "-c", command, writes)
    assert runyard.json("show", "1")["metrics"]["loss"] == writes


@pytest.mark.slow
def test_ranks_are_told_apart_without_their_variables_and_under_a_rank_of_sruns(runyard, tmp_path):
    script = f"""
        [ $RANK = 0 ] && touch {tmp_path}/up && exec sleep 600
        until [ -e {tmp_path}/up ]; do echo; sleep 0.1; done
        exec env -i /bin/sh -c 'kill -STOP $$'
    """
    job = ["resources.processes=2", f"hang_timeout={stretched(2)}", "--", "sh", "-c", script]
    runyard("run", *job, env={"PMI_RANK": "0"}, code=1)
    incident = attempts_of(runyard)[0].incident()
    assert (incident.suspects, [state.rank for state in incident.ranks]) == ([1], [0, 1])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs ptrace")
def test_a_rank_that_outlives_sigkill_is_named(runyard, tmp_path):
    script = f"echo $$ > {tmp_path}/pid; exec sleep 600"
    limits = ["env.RUNYARD_GRACE=0.5", "env.RUNYARD_NODE_TIMEOUT=0.5"]
    runyard("run", "--detach", *limits, "--", "sh", "-c", script)
    pid = int(wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    (attempt,) = attempts_of(runyard)
    # Its parent cannot see a traced process end until the tracer has.
    is_traced = ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None) == 0
    attempt.cancel_path.touch()
    if not is_traced:
        pytest.skip("may not trace")
    try:
        wait_until(lambda: f"rank 0 (process {pid} " in attempt.log_path.read_text())
        wait_until(lambda: not is_alive(pid))  # or the one wait below would come too soon to release it
    finally:
        os.waitpid(pid, os.WNOHANG)
    assert wait_until(attempt.outcome).status == "cancelled"
    assert attempt.log_path.read_text().count("has not ended") == 1


@pytest.mark.slow
def test_the_watchdog_ends_the_job_while_its_supervisor_waits_for_a_file(runyard, tmp_path):
    script = f'mkfifo "$RUNYARD_OUTPUT/metrics.json"; echo $$ > {tmp_path}/pid; '
    script += "while echo; do sleep 0.2; done"  # so the silence begins only when the supervisor blocks
    runyard("run", "--detach", f"hang_timeout={stretched(6)}", "--", "sh", "-c", script)
    pid = int(wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    wait_until(lambda: not is_alive(pid))
    (attempt,) = attempts_of(runyard)
    assert attempt.outcome() is None
    with open(fifo := attempt.run.output_dir / "metrics.json", "wb"):
        os.unlink(fifo)
    runyard("wait", "1", code=1)
    assert attempt.outcome().cause == "file-system"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_the_ranks_of_a_jobs_own_launcher_are_found(runyard):
    runyard.write(
        "train.py",
        """
        import os, signal, time
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            while not os.path.exists("asleep"): time.sleep(0.02)
            open("frozen", "w"); os.kill(os.getpid(), signal.SIGSTOP)
        open("asleep", "w"); time.sleep(600)
        """,
    )
    command = "while sleep 0.2; do [ -e frozen ] || echo; done & mpirun --allow-run-as-root python train.py"
    job = [
        "resources.launcher=none",
        "resources.processes=2",
        f"hang_timeout={stretched(2)}",
        "env.RUNYARD_GRACE=1",
    ]
    runyard("run", *job, "--", "sh", "-c", command, code=1)
    incident = attempts_of(runyard)[0].incident()
    assert (incident.suspects, [state.place.line for state in incident.ranks]) == ([1], [5, 4])


def rank(state="idle", collective="", **facts):
    return {"state": state, "collective": collective, **facts}


WAITING = rank(collective="all_reduce of [4]", precedents=9)
BARRIER = rank(collective="barrier")


def judged(*ranks, recipe="gpt2", hang_timeout=10.0, seconds=4000, changes=None):
    """When the judge ends a job that shows no sign of life, and why; and when it warns."""
    job = Job(
        name="",
        directory="",
        recipe=recipe,
        hang_timeout=hang_timeout,
        resources=Resources(processes=len(ranks)),
    )
    orders, warnings = [], []
    judge = Judge(
        job, Rendezvous(Node(), 0, [LOOPBACK], 20), 0, orders.append, lambda _: warnings.append(now)
    )
    for now in range(seconds):
        ranks = (changes or {}).get(now, ranks)
        judge.hear(0, Quiet(now), now)
        judge.tick(now)
        if orders and isinstance(orders[-1], Inspect):
            orders.clear()
            states = [RankState(rank=number, host="a", **facts) for number, facts in enumerate(ranks)]
            judge.hear(0, Inspection(states, {}, 0), now)
            judge.tick(now)
        if orders and isinstance(orders[0], Stop):
            return now, orders[0].verdict.incident.suspects, warnings
    return None, None, warnings


@pytest.mark.parametrize(
    ("ranks", "suspects"),
    [
        ([WAITING, rank("busy")], [1]),
        ([WAITING, rank("frozen", "all_reduce of [4]"), WAITING], [1]),
        ([rank("busy", phase="save"), rank("frozen")], [1]),
        ([BARRIER, WAITING], [0]),
        ([BARRIER, WAITING, BARRIER], [1]),
        ([BARRIER | {"step": 5}, rank(collective="broadcast", step=4)], [1]),
        ([BARRIER, rank(collective="broadcast")], []),
        ([WAITING | {"phase": "save", "state": "busy"}] * 2, []),  # NCCL spins while it waits
        ([BARRIER | {"step": 5}, rank(collective="broadcast")], []),
        ([WAITING, rank("exited", exit_code=0)], [1]),
        ([rank(collective="MPI_Finalize")] * 2 + [rank(collective="MPI_Allreduce")], [0, 1]),
        ([rank(collective="MPI_Finalize"), rank("busy")], [1]),
    ],
)
def test_who_is_suspected(ranks, suspects):
    assert judged(*ranks) == (10, suspects, [])


@pytest.mark.parametrize("phase", ["start", "compile", "evaluate", "save"])
def test_a_long_phase_is_never_ended_while_busy_and_late_when_idle(phase):
    assert judged(rank("busy", phase=phase), WAITING) == (None, None, [50])
    assert judged(rank("idle", phase=phase), WAITING)[:2] == (55, [0])


def test_a_job_that_has_just_left_a_long_phase_gets_time():
    assert judged(rank("busy", phase="start"), changes={9: [rank("busy")]})[0] == 15


def test_defaults_for_recipes_and_commands():
    assert judged(rank(), hang_timeout=None)[0] == 600
    assert judged(rank("busy"), hang_timeout=None)[0] == 3300
    assert judged(rank("busy"), hang_timeout=None, recipe=None) == (None, None, [600])
    assert judged(WAITING | {"collective_age": 1.0}, WAITING) == (None, None, [])


def exit_of(number, code, *lines):
    state = RankState(rank=number, host="a", state="exited", exit_code=code)
    return Exit(state, Verdict("failed" if code else "done", "", code), list(lines))


def judge_of(ranks):
    job = Job(name="", directory="", hang_timeout=10.0, resources=Resources(processes=ranks))
    return Judge(job, Rendezvous(Node(), 0, [LOOPBACK], 20), 0, [].append, [].append)


def test_a_stop_that_comes_after_the_end_changes_nothing():
    judge = judge_of(1)
    judge.hear(0, exit_of(0, 0), 1)
    judge.tick(1)
    judge.hear(0, Stop(Verdict("stopped", "by its last printed loss")), 1)
    assert judge.verdict().status == "done"


def test_an_echo_during_an_inspection_still_waits_for_the_real_failure():
    judge = judge_of(2)
    judge.tick(5)
    judge.hear(0, exit_of(0, 1, "[gloo/pair.cc] Connection closed by peer"), 6)
    judge.hear(0, Inspection([RankState(rank=1, host="a", state="busy")], {}, 0), 6)
    judge.tick(6)
    judge.hear(0, exit_of(1, 7), 7)
    judge.tick(7)
    assert (judge.verdict().cause, judge.verdict().exit_code) == ("exit", 7)

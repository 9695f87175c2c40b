"""How runs end, and that the record says so."""

import os
import signal
import subprocess

import pytest

from runyard.launch.job.shell import takes_more_words

from support import is_alive, wait_until


@pytest.mark.slow
def test_an_exit_code_is_recorded(runyard):
    runyard("run", "--", "sh", "-c", "echo out; echo err >&2; exit 7", code=1)
    run = runyard.json("show", "last")
    assert (run["status"], run["exit_code"]) == ("failed", 7)
    assert runyard("logs", "1").stdout.startswith("out\nerr\n")


@pytest.mark.slow
def test_a_script_that_raises_before_tee_fails_the_run(runyard):
    runyard.write("t.py", "print('loss=0.1'); 1 / 0")
    runyard("run", runyard.write("job.yaml", "command: python t.py | tee log"), code=1)
    runyard("run", "--", "bash", "-c", "python t.py | tee log", code=1)
    runyard("run", "--", "bash", "-c", "python -c 'while True: print(1)' | head -1")
    assert runyard.statuses() == ["failed", "failed", "done"]


def test_a_missing_program_fails_with_its_name(runyard):
    assert "could not start no-such-program" in runyard("run", "--", "no-such-program", code=1).stderr
    assert runyard.json("show", "1")["exit_code"] == 127


@pytest.mark.slow
@pytest.mark.parametrize("whole_group", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_interrupts_even_a_job_that_then_exits_zero(runyard, number, whole_group):
    launcher = runyard.start("run", "--", "sh", "-c", "trap 'exit 0' TERM INT; echo ready; sleep 600 & wait")
    while launcher.stdout.readline() != "ready\n":
        assert launcher.poll() is None
    (os.killpg if whole_group else os.kill)(launcher.pid, number)
    if number == signal.SIGINT:  # a shell's background child ignores SIGINT, so it takes a second Ctrl-C
        wait_until(lambda: list(runyard.home.glob("1/*/stopping")))
        launcher.send_signal(number)
    assert launcher.wait() == 128 + number
    assert runyard.statuses() == ["interrupted"]


@pytest.mark.slow
def test_cancel_ends_every_process_of_the_job_and_no_other(runyard, tmp_path):
    runyard.write(
        "family.py",
        """
        import os, signal, sys, time
        def live(role):
            with open(sys.argv[1], "a") as file:
                file.write(f"{os.getpid()}\\n")
            time.sleep(600)
        if os.fork() == 0:
            if os.fork() == 0:
                os.setsid()
                if os.fork():
                    os._exit(0)
                live("an orphaned grandchild in a new session")
            live("a child")
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            live("a child that ignores SIGTERM")
        live("the job")
        """,
    )
    pids = tmp_path / "pids"
    with subprocess.Popen(["sleep", "600"]) as unrelated:
        runyard("run", "--detach", "env.RUNYARD_GRACE=0.5", "--", "python", "family.py", pids)
        wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 4)
        runyard("cancel", "1")
        survivors, unrelated_lives = (
            [pid for pid in pids.read_text().split() if is_alive(int(pid))],
            unrelated.poll() is None,
        )
        unrelated.kill()
    assert (survivors, unrelated_lives) == ([], True)
    assert runyard.statuses() == ["cancelled"]
    runyard("wait", "1", code=1)


@pytest.mark.slow
def test_what_a_job_leaves_running_for_long_is_ended_and_fails_the_run(runyard):
    runyard.write("start.sh", "sleep 600 &\necho $!")
    printed = runyard("run", "env.RUNYARD_GRACE=0.3", "--", "sh", "start.sh", code=1).stdout
    assert not is_alive(int(printed.split()[0]))
    (found,) = runyard.json("why", "1")["findings"]
    assert "left `sleep 600` running" in found["cause"] and "`wait`" in found["remedy"]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "status"), [(0, "done"), (5, "failed")])
def test_a_background_trainer_is_waited_for_and_its_ending_counts(runyard, code, status):
    runyard.write("start.sh", f"python -c 'import time; time.sleep(0.6); print(\"loss=2\"); exit({code})' &")
    (run,) = runyard.json("run", "--", "sh", "start.sh", code=None)
    assert (run["status"], run["exit_code"], run["metrics"]["loss"]) == (status, code, 2)


@pytest.mark.slow
def test_helpers_that_outlive_a_program_for_a_moment_are_no_failure(runyard):
    runyard.write(
        "t.py",
        """
        import multiprocessing, subprocess
        if __name__ == "__main__":
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                pool.map(abs, [1])
            subprocess.Popen(["sleep", "600"]).terminate()
        """,
    )
    runyard("run", "--", "python", "t.py")


@pytest.mark.slow
def test_piped_input_is_refused_even_if_it_is_slow_to_come(runyard):
    assert "< /dev/null" in runyard.refuses("run", "--", "cat", input="1\n")
    with runyard.write("input.txt", "1").open() as file:
        assert "standard input" in runyard.refuses("run", "--", "cat", stdin=file)
    with subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE) as slow:
        try:
            runyard.refuses("run", "--", "cat", stdin=slow.stdout)
        finally:
            slow.kill()


@pytest.mark.slow
def test_an_idle_input_neither_hangs_a_job_nor_is_refused(runyard):
    assert runyard.start("run", "--", "cat", stdin=subprocess.PIPE).wait(timeout=60) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "reason"), [("resources.time=0.3s", "time limit"), ("hang_timeout=0.3", "nothing for")]
)
def test_limits_fail_the_run(runyard, limit, reason):
    (run,) = runyard.json("run", limit, "--", "sleep", "600", code=1)
    assert run["status"] == "failed" and reason in run["reason"]


@pytest.mark.slow
def test_retries_continue_as_resume_says_and_keep_files(runyard):
    runyard.write(
        "job.yaml",
        """
        command: [sh, count.sh]
        resume: [--from, "{file}"]
        config: {file: tries.txt}
        retries: 2
        """,
    )
    runyard.write(
        "count.sh",
        'echo "arguments: $*"; echo x >> tries.txt; n=$(wc -l < tries.txt); echo "loss=$n"; [ $n = 3 ]',
    )
    printed = runyard("run", "job.yaml").stdout
    assert [line for line in printed.splitlines() if "arguments" in line] == [
        "arguments: ",
        *["arguments: --from tries.txt"] * 2,
    ]
    assert [attempt["status"] for attempt in runyard.json("show", "1")["attempts"]] == [
        "failed",
        "failed",
        "done",
    ]
    assert runyard.json("metrics", "1") == [{"step": step, "loss": step} for step in (1, 2, 3)]


@pytest.mark.slow
def test_retries_run_out(runyard):
    runyard("run", "retries=1", "--", "false", code=1)
    assert [attempt["status"] for attempt in runyard.json("show", "1")["attempts"]] == ["failed", "failed"]


@pytest.mark.slow
def test_a_command_without_resume_starts_over_and_is_told_so(runyard, tmp_path):
    runyard(
        "run",
        "--",
        "sh",
        "-c",
        f"echo step=1 a=1; [ -e {tmp_path}/seen ] && exit; touch {tmp_path}/seen; echo step=2 a=2; exit 1",
        code=1,
    )
    assert "starts over" in runyard("resume", "1").stdout
    assert runyard.json("metrics", "1") == [{"step": 1, "a": 1}]
    assert "already done" in runyard("resume", "1").stderr


@pytest.mark.slow
def test_resume_may_be_another_command_and_may_only_lengthen(runyard):
    runyard.write(
        "job.yaml",
        """
        command: echo start {lr} {epochs} {warmup_steps}
        resume: {command: 'echo again {epochs}'}
        config: {lr: 1, epochs: 2, warmup_steps: 1}
        """,
    )
    runyard("run", "job.yaml")
    assert "runyard fork 1 lr=" in runyard.refuses("resume", "1", "lr=2")
    assert "runyard fork" in runyard.refuses("resume", "1", "warmup_steps=9")
    assert "shorten" in runyard.refuses("resume", "1", "epochs=1")
    assert runyard("resume", "1", "epochs=5").stdout == "again 5\n"
    assert runyard.json("show", "1")["config"]["epochs"] == 5


@pytest.mark.parametrize(
    ("line", "fits"),
    [
        ("cd src && source env.sh && python t.py \\\n --a 1 > log 2>&1\n", True),
        ("python t.py --note 'a | b'", True),
        ("python t.py | tee log", False),
        ("python t.py\npython eval.py", False),
        ("python t.py # the main run", False),
    ],
)
def test_whether_added_arguments_would_reach_the_program(line, fits):
    assert takes_more_words(line) == fits


def test_a_pipeline_takes_no_resume_arguments(runyard):
    runyard.write("job.yaml", "command: python t.py | tee log\nresume: [--resume]")
    said = runyard.refuses("run", "job.yaml")
    assert "resume: {command:" in said


@pytest.mark.slow
def test_a_live_run_is_not_resumed_and_two_resumes_start_it_once(runyard, board):
    runyard("run", "--detach", "--", *board.command("a"))
    board.wait_for_starts(1)
    assert "still running" in runyard.refuses("resume", "1")
    runyard("cancel", "1")
    rivals = [runyard.start("resume", "1", "--detach") for _ in range(3)]
    assert sorted(rival.wait() for rival in rivals) == [0, 2, 2]
    board.release()
    runyard("wait", "1")
    assert (len(board.starts()), board.ends()) == (2, ["a"])


@pytest.mark.slow
def test_a_frozen_command_is_taken_over_and_does_not_wake_to_run_twice(runyard, board):
    runyard("run", "--detach", "--", *board.command("a"))
    (frozen,) = board.wait_for_starts(1)
    for pid in (frozen["supervisor"], frozen["pid"]):
        os.kill(pid, signal.SIGSTOP)
    board.release()
    runyard("resume", "1")
    assert not is_alive(frozen["pid"])
    os.kill(frozen["supervisor"], signal.SIGCONT)
    wait_until(lambda: not is_alive(frozen["supervisor"]))
    assert (runyard.statuses(), board.ends()) == (["done"], ["a"])


@pytest.mark.slow
def test_should_stop_lets_a_script_save_before_it_ends(runyard):
    runyard.write(
        "train.py",
        """
        import time, runyard
        while not runyard.should_stop():
            (runyard.output_dir() / "started").touch()
            time.sleep(0.02)
        (runyard.output_dir() / "saved").touch()
        """,
    )
    runyard("run", "--detach", "--", "python", "train.py")
    wait_until((runyard.home / "1/output/started").exists)
    runyard("cancel", "1")
    assert (runyard.home / "1/output/saved").exists()
    assert runyard.statuses() == ["cancelled"]

import json
import signal
import sys

import psutil
import pytest
from train.training import tiny_job

from runyard.diagnose import diagnose_run
from runyard.store.run import Run

from support import wait_until
from support.cases import mostly_slow

WAIT = "import time; print('ready', flush=True); time.sleep(600)"


def first_finding(runyard, number=1):
    found = diagnose_run(Run(runyard.home / str(number))).findings[0]
    assert found.cause and found.evidence and found.remedy
    return found


def start_waiting(runyard):
    process = runyard.start("run", "--", "python", "-c", WAIT)
    log = runyard.home / "1/attempt-1/log.txt"
    wait_until(lambda: log.exists() and "ready" in log.read_text())
    return process


@pytest.mark.parametrize(
    ("script", "cause", "evidence", "remedy"),
    mostly_slow(
        [
            ("rates = {}\nrates['lr']", "An exception: KeyError: 'lr'", "rates['lr']", "train.py:2"),
            ("import torhc", "ModuleNotFoundError", "import torhc", "Install what provides torhc"),
            ("bytearray(1 << 60)", "Out of memory", "MemoryError", "more memory"),
            ("open('/dev/full', 'wb', 0).write(b'x')", "disk is full", "No space left", "Free space"),
            ("import os; os.kill(os.getpid(), 9)", "SIGKILL", "exit code 137", "memory"),
            (
                "import os; os.kill(os.getpid(), 11)",
                "native code, with SIGSEGV",
                "exit code 139",
                "FAULTHANDLER",
            ),
            ("import os; os.kill(os.getpid(), 10)", "killed by SIG", "attempt 1", "runyard resume 1"),
            ("print('no such split'); exit(7)", "exit code 7", "log.txt:1: no such split", "runyard logs 1"),
            (
                "import os; os.write(1, bytes(range(128)) * 9); exit(3)",
                "exit code 3",
                "log.txt:",
                "runyard logs",
            ),
            ("print('step 3 loss nan'); exit(1)", "NaN", "step 3 loss nan", "learning rate"),
        ]
    ),
)
def test_a_failure_has_its_cause_evidence_and_remedy(runyard, script, cause, evidence, remedy):
    if "/dev/full" in script and sys.platform != "linux":
        pytest.skip("needs /dev/full")
    runyard.write("train.py", script)
    runyard("run", "--", "python", "train.py", code=1)
    found = first_finding(runyard)
    assert cause in found.cause and evidence in found.evidence and remedy in found.remedy


@pytest.mark.slow
def test_success_has_no_finding_whatever_it_printed_unless_its_loss_is_nan(runyard):
    runyard("run", "--", "python", "-c", "print('RuntimeError: CUDA out of memory')")
    assert runyard.json("why", "1")["findings"] == []
    script = "import runyard\nfor value in (2, 'nan', 1, 'nan', 'inf'): runyard.log({'loss': float(value)})"
    runyard("run", "--", "python", "-c", script)
    (found,) = runyard.json("why")["findings"]
    assert "NaN" in found["cause"] and found["evidence"] == "loss is NaN or infinite from step 4 on"


@pytest.mark.slow
def test_a_time_limit_a_hang_and_a_missing_program(runyard):
    jobs = [
        {"name": "slow", "command": "sleep 600", "resources": {"time": "0.2s"}},
        {"name": "stuck", "command": "sleep 600", "hang_timeout": "0.5s", "retries": 1},
        {"name": "typo", "command": "pyhton train.py"},
    ]
    for job in jobs:
        runyard("run", runyard.write("job.json", json.dumps(job)), code=1)
    assert "time limit" in first_finding(runyard, 1).cause
    assert "runyard resume 1 resources.time=" in first_finding(runyard, 1).remedy
    assert "hang" in first_finding(runyard, 2).cause
    assert "Attempt 1 ended as failed" in runyard("why", "stuck").stdout
    assert "not found" in first_finding(runyard, 3).cause and "pyhton" in first_finding(runyard, 3).evidence


@pytest.mark.slow
def test_a_run_that_is_running_and_then_cancelled(runyard):
    process = start_waiting(runyard)
    assert runyard.json("why", "1")["findings"] == []
    runyard("cancel", "1")
    process.wait()
    assert "cancelled" in first_finding(runyard).cause


def test_an_interrupted_run(runyard):
    process = start_waiting(runyard)
    process.send_signal(signal.SIGINT)
    process.wait()
    found = first_finding(runyard)
    assert "Ctrl-C" in found.cause and "runyard resume 1" in found.remedy and "starts over" in found.remedy


def test_a_lost_run(runyard):
    process = start_waiting(runyard)
    psutil.Process(Run(runyard.home / "1").latest().start().supervisor.pid).kill()
    process.wait()
    found = first_finding(runyard)
    assert "lost" in found.cause and "log.txt:1: ready" in found.evidence


@pytest.mark.slow
def test_a_run_wins_over_a_file_of_its_name_and_a_path_over_both(runyard):
    runyard("run", "--", "false", code=1)
    runyard.write("1", "Duplicate GPU detected")
    said = runyard("why", "1")
    assert said.stdout.startswith("Run 1 failed") and "./1" in said.stderr
    assert "same GPU" in runyard("why", "./1").stdout
    assert runyard("why", runyard.home / "1").stdout == said.stdout
    assert "no run '7'" in runyard.refuses("why", "7")


@pytest.mark.slow
def test_of_several_ranks_the_first_failure_is_the_cause(runyard):
    script = """
        import os, time
        if os.environ["RANK"] == "1":
            time.sleep(0.2)
            {}["lr"]
        print("RuntimeError: [gloo] Connection closed by peer", flush=True)
        time.sleep(600)
    """
    runyard.write("train.py", script)
    jobs = [
        {"name": "train", "command": "python train.py", "resources": {"processes": 2}},
        {"name": "after", "command": "true", "needs": "train"},
    ]
    runyard("run", runyard.write("job.json", json.dumps({"jobs": jobs})), code=1)
    (found,) = runyard.json("why", "train")["findings"]
    assert found["cause"] == "Rank 1 failed first. An exception: KeyError: 'lr'"
    assert "rank-1.txt:" in found["evidence"] and "train.py:4" in found["remedy"]
    assert "runyard why 1" in first_finding(runyard, 2).remedy


@pytest.mark.slow
def test_a_recipe_that_diverges_is_told_to_fork_with_a_lower_rate(runyard):
    runyard("run", tiny_job(runyard, {"optim.lr": 1e30, "optim.name": "sgd", "optim.clip": None}), code=1)
    found = first_finding(runyard)
    assert "diverged" in found.cause and "runyard fork 1 optim.lr=1e+29" in found.remedy


HANDLED = "import traceback\ntry: import apex\nexcept ImportError: traceback.print_exc()\n"
BAR = "import tqdm\nfor at in tqdm.trange(4, mininterval=0): pass\n"
STATE_DICT = "Error(s) in loading state_dict for Net:\\n\\tsize mismatch for a\\n\\tsize mismatch for b"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "cause", "evidence", "never"),
    [
        ("print('best_val_loss=inf'); exit('validation file not found')", ["file not found"], [], "NaN"),
        ("print('step=1 loss=nan'); exit('validation file not found')", ["file not found"], [], "NaN"),
        ("print('CUDA out of memory; halving'); {}['k']", ["KeyError"], [], "memory"),
        (HANDLED + "exit('dataset folder is empty')", ["dataset folder is empty"], [], "apex"),
        (
            HANDLED + "import subprocess\nsubprocess.run(['ls', 'absent'], check=True)",
            ["CalledProcessError"],
            ["No such file"],
            "apex",
        ),
        ("print('download: Connection closed by peer'); exit('no data')", ["no data"], [], "ranks"),
        ("print('Host key verification failed.'); exit('no data')", ["no data"], [], "SSH"),
        ("print('sh: line 1: 55 Segmentation fault nvidia-smi'); exit('no data')", ["no data"], [], "native"),
        ("raise ValueError('File too large to parse: a.txt')", ["ValueError"], [], "disk"),
        ("raise ExceptionGroup('two', [KeyError('a'), OSError('b')])", ["OSError: b"], ["KeyError"], "---"),
        (HANDLED + BAR + "exit(3)", ["exit code 3"], [], "apex"),
        (HANDLED + BAR.replace("pass", "at == 2 and exit(3)"), ["exit code 3"], [], "apex"),
        (BAR.replace("pass", "1 / (2 - at)"), ["An exception: ZeroDivisionError"], [], "words"),
        (HANDLED + "1 / 0", ["ZeroDivisionError"], [], "apex"),
        (
            "try: {}['k']\nexcept KeyError as e: raise OSError('x') from e",
            ["OSError", "KeyError"],
            [],
            "words",
        ),
        ("try: {}['k']\nfinally: 1 / 0", ["ZeroDivisionError", "KeyError: 'k'"], [], "words"),
        (
            "import subprocess, sys\nsubprocess.run([sys.executable, '-c', '1 / 0'], check=True)",
            ["ZeroDivisionError"],
            ["CalledProcessError"],
            "words",
        ),
        (
            "import subprocess\nsubprocess.run(['ls', 'absent'], check=True)",
            ["CalledProcessError"],
            ["No such file"],
            "words",
        ),
        (f"raise RuntimeError('{STATE_DICT}')", ["size mismatch for a"], ["size mismatch for b"], "words"),
        (
            "import atexit\natexit.register(print, 'bye')\nraise OSError('no model.\\nLog in first.')",
            ["An exception: OSError"],
            ["Log in first.", "bye"],
            "words",
        ),
        ("x = (1,\ndef f(:", ["SyntaxError"], ['File "train.py"'], "exit code"),
    ],
)
def test_it_starts_from_what_ended_the_job(runyard, script, cause, evidence, never):
    runyard.write("train.py", script)
    runyard("run", "--", "python", "train.py", code=1)
    (found,) = diagnose_run(Run(runyard.home / "1")).findings
    assert [text for text in cause if text not in found.cause] == []
    assert [text for text in evidence if text not in found.evidence] == []
    assert never not in found.cause + found.remedy.replace(str(runyard.project), "")


@pytest.mark.slow
def test_a_breakpoint_is_told_to_ask_for_a_terminal(runyard):
    runyard("run", "--", "python", "-c", "breakpoint()\nprint(1)", code=1)
    assert "--interactive" in first_finding(runyard).remedy

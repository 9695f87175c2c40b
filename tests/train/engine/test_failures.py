"""Kills, signals, full disks and second writers, with real processes and the real command line."""

import contextlib
import random
import resource
import signal
import time

import psutil
import pytest
from train.training import contents, ending, steps_saved, stored, tiny_job, untimed, weights_of

from runyard.store import checkpoints
from runyard.store.metrics import history

from support import Runyard, is_alive, wait_until

LONG = {
    "train.steps": 240,
    "optim.schedule_steps": None,
    "train.checkpoint_every": 7,
    "train.eval_every": 25,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    runyard = Runyard(folder, folder / "cache")
    runyard("run", tiny_job(runyard, LONG))
    return ending(stored(runyard, 1))


def worker_of(runyard, attempt):
    def find():
        for process in psutil.process_iter(["cmdline"]):
            if (process.info["cmdline"] or [])[-2:] == [
                "train",
                str(runyard.home / "1" / f"attempt-{attempt}"),
            ]:
                return process
        return None

    return wait_until(find)


def wait_for_step(runyard, attempt, step):
    """Until this attempt has begun to train, and the run has logged `step`."""
    wait_until((runyard.home / "1" / f"attempt-{attempt}" / "training.json").exists, interval=0.005)
    wait_until(lambda: any(row["step"] >= step for row in history(stored(runyard, 1))), interval=0.005)


def freeze_during_a_save(worker, folder):
    """Leaves the worker stopped while a checkpoint is half written."""

    def caught():
        worker.suspend()
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, interval=0.0005)
        if any(folder.glob("checkpoints/.step-*.partial/model.safetensors")):
            return True
        worker.resume()
        return False

    wait_until(caught, interval=0.0005)


@pytest.mark.slow
def test_sigkill_at_random_moments_and_during_a_save_changes_no_bit(runyard, unbroken):
    chance = random.Random(7)
    command = ["run", tiny_job(runyard, LONG)]
    for attempt, step in enumerate([chance.randrange(1, 40), chance.randrange(50, 90), 100], 1):
        launcher = runyard.start(*command)
        worker = worker_of(runyard, attempt)
        wait_for_step(runyard, attempt, step)
        if attempt == 3:
            freeze_during_a_save(worker, runyard.home / "1" / "attempt-3")
        else:
            time.sleep(chance.uniform(0, 0.03))
        worker.kill()
        assert launcher.wait() != 0
        command = ["resume", 1]
    runyard("resume", 1)
    assert ending(stored(runyard, 1)) == unbroken
    assert not list(runyard.home.rglob("*.partial"))


@pytest.mark.slow
def test_kills_of_a_loading_process_and_of_its_trainer_change_no_bit(runyard, unbroken):
    launcher = runyard.start("run", tiny_job(runyard, {**LONG, "train.data_workers": 2}))
    worker = worker_of(runyard, 1)
    wait_for_step(runyard, 1, 4)
    killed, orphaned = worker.children()
    killed.kill()
    wait_until(lambda: not killed.is_running(), interval=0.005)  # the trainer has noticed
    supervisor = stored(runyard, 1).latest().start().supervisor.find()
    supervisor.suspend()  # it would kill the orphan itself
    try:
        worker.kill()
        wait_until(lambda: not is_alive(orphaned.pid))
    finally:
        supervisor.resume()
    assert launcher.wait() != 0

    launcher = runyard.start("resume", 1)
    worker = worker_of(runyard, 2)
    wait_for_step(runyard, 2, 0)
    for process in (*wait_until(worker.children, interval=0.005), worker):  # as a scheduler does
        process.terminate()
    assert launcher.wait() != 0
    log = stored(runyard, 1).latest().log_path.read_text()
    assert "which is saved" in log and "warning" not in log
    runyard("resume", 1)
    assert ending(stored(runyard, 1)) == unbroken


@pytest.mark.slow
def test_signals_save_and_exit_non_zero(runyard, unbroken):
    command = ["run", tiny_job(runyard, {**LONG, "train.checkpoint_every": None})]
    for attempt, number in enumerate([signal.SIGTERM, signal.SIGINT], 1):
        launcher = runyard.start(*command)
        worker = worker_of(runyard, attempt)
        wait_for_step(runyard, attempt, 30 * attempt)
        launcher.send_signal(number)
        with contextlib.suppress(psutil.NoSuchProcess):
            while is_alive(worker.pid):  # an impatient user must not abort the save
                worker.send_signal(number)
                time.sleep(0.002)
        assert launcher.wait() != 0
        assert runyard.statuses() == ["interrupted"]
        run = stored(runyard, 1)
        assert f"Interrupted at step {steps_saved(run)[-1]}," in run.latest().log_path.read_text()
        assert steps_saved(run)[-1] >= untimed(run)[-1]["step"]
        command = ["resume", 1]
    runyard("resume", 1)
    assert ending(stored(runyard, 1)) == unbroken


@pytest.mark.slow
def test_a_signal_during_start_up_ends_the_run_before_it_trains(runyard):
    launcher = runyard.start("run", tiny_job(runyard))
    worker = worker_of(runyard, 1)
    worker.suspend()
    worker.terminate()
    worker.resume()
    assert launcher.wait() != 0
    attempt = stored(runyard, 1).latest()
    assert (attempt.outcome().exit_code, attempt.training()) == (128 + signal.SIGTERM, None)
    assert "Traceback" not in attempt.log_path.read_text()


@pytest.mark.slow
def test_a_frozen_run_that_wakes_after_a_resume_damages_nothing(runyard, unbroken):
    runyard.start("run", tiny_job(runyard, LONG))
    worker = worker_of(runyard, 1)
    wait_for_step(runyard, 1, 30)
    freeze_during_a_save(worker, runyard.home / "1" / "attempt-1")
    supervisor = stored(runyard, 1).latest().start().supervisor.find()
    supervisor.suspend()
    runyard("resume", 1)
    second = contents(runyard.home / "1" / "attempt-2")
    for process in (worker, supervisor):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
        wait_until(lambda process=process: not is_alive(process.pid))
    assert contents(runyard.home / "1" / "attempt-2") == second
    assert ending(stored(runyard, 1)) == unbroken
    assert runyard.statuses() == ["done"]


@pytest.mark.slow
def test_a_failed_save_is_reported_and_harms_nothing(runyard):
    runyard("run", tiny_job(runyard, {"model.width": 64, "train.steps": 10}))
    run = stored(runyard, 1)
    first = checkpoints.choose(run, "10").path
    before = contents(first)
    limit = len(before["optimizer.safetensors"]) - 1000

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    failed = runyard("resume", 1, "train.steps=20", code=1, preexec_fn=limit_files)
    assert "step-00000020: File too large" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert runyard.statuses() == ["failed"]
    assert contents(first) == before
    assert list(run.path.glob("attempt-*/checkpoints/*")) == [first]
    runyard("resume", 1)
    assert steps_saved(run) == [10, 20]


@pytest.mark.slow
def test_divergence_fails_the_run_with_one_message(runyard):
    job = tiny_job(runyard, {"optim.name": "sgd", "optim.lr": 1e30, "train.checkpoint_every": 1})
    failed = runyard("run", job, code=1)
    assert "diverged" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert "optim.lr=" in stored(runyard, 1).latest().outcome().reason
    assert all(weight.isfinite().all() for weight in weights_of(stored(runyard, 1)).values())


@pytest.mark.slow
def test_a_fork_steps_at_its_own_rate_and_changed_data_is_noticed(runyard):
    constant = {"optim.schedule": "constant", "optim.warmup_steps": 0, "train.checkpoint_every": 10}
    runyard("run", tiny_job(runyard, {**constant, "train.steps": 11}))
    parent = stored(runyard, 1)
    before = contents(parent.path)
    runyard("fork", 1, "--at", 10, "optim.lr=0.001")
    start, fast, slow = weights_of(parent, "10"), weights_of(parent), weights_of(stored(runyard, 2))
    for name, weight in start.items():
        assert (10 * (slow[name] - weight)).flatten().tolist() == pytest.approx(
            (fast[name] - weight).flatten().tolist(), abs=2e-6
        )
    assert max(float((fast[name] - weight).abs().max()) for name, weight in start.items()) > 1e-3
    assert contents(parent.path) == before
    assert "fork" in runyard.refuses("resume", 1, "optim.lr=0.001")
    assert "model.width=16" in runyard.refuses("fork", 1, "--at", 10, "model.width=32")
    assert "past this run's 5 steps" in runyard.refuses("fork", 1, "--at", 10, "train.steps=5")
    with (runyard.project / "book.txt").open("a") as book:
        book.write("the end")
    assert "data.train changed" in runyard.refuses("resume", 1, "train.steps=20")

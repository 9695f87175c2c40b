"""Runs and checkpoints made by the real store, with seeded bytes in place of a model."""

import random
import time

from runyard.spec.job import Job
from runyard.store import checkpoints, metrics
from runyard.store.home import Home
from runyard.store.records import Request, RunRecord, Training

JOB = Job(name="tiny", directory="/", recipe="gpt2", config={"train": {"steps": 100}})
REQUEST = Request(job=JOB, submitted=0, launcher="none")


def new_attempt(home_path):
    home = Home(home_path)
    home.create()
    attempt = home.create_run(RunRecord(id=home.reserve_runs(1)[0], created=0, job=JOB), REQUEST)
    attempt.write_training(Training(start_step=0, total_steps=100, choices={"threads": 3}))
    return attempt


def resume(run):
    attempt = run.latest().claim_next(REQUEST)
    attempt.write_training(Training(start_step=checkpoints.newest_whole(run).step, total_steps=100))
    return attempt


def weights(step, size=100):
    return random.Random(step).randbytes(size)


def log(attempt, step):
    with metrics.MetricsWriter(attempt) as writer:
        writer.write(step, {"train/loss": 1 / step})


def save(attempt, step, size=100, score=None):
    log(attempt, step)
    with checkpoints.publishing(attempt, step, score) as draft:
        (draft / "model.safetensors").write_bytes(weights(step, size))
        (draft / "tokenizer").mkdir()
        (draft / "tokenizer/empty.txt").touch()
    return checkpoints.Checkpoint(checkpoints.folder_for(attempt.path, step), step)


def send(mirror, checkpoint):
    mirror.upload(checkpoint)
    until(lambda: mirror._uploaded_step == checkpoint.step)


def until(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")

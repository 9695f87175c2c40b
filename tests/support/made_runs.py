"""Finished runs that are written straight into a home, which is far quicker than running them."""

import json

from runyard.spec.job import Job
from runyard.store import records
from runyard.store.metrics import LOGGED
from runyard.store.records import Outcome, Request, RunRecord, Training

JOB = Job(name="run", directory="/", recipe="gpt2")
REQUEST = Request(job=JOB, submitted=0, launcher="none")


def make(home, rows, *, parent=None, started=100, name="run", **config):
    home.create()
    number = max((run.id for run in home.runs()), default=0) + 1
    record = RunRecord(id=number, created=0, job=JOB.but(name=name, config=config), parent=parent)
    return fill(home.create_run(record, REQUEST), rows, started).run


def fill(attempt, rows, started, start_step=0):
    start = {"supervisor": json.loads(records.encode(records.ProcessId.of(1))), "time": started}
    records.write(attempt.path / "start.json", start)
    attempt.write_training(Training(start_step=start_step, total_steps=9))
    attempt.write_outcome(Outcome(status="done", time=0))
    append(attempt.path / LOGGED, "".join(f"{json.dumps(row)}\n" for row in rows))
    return attempt


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def losses(values, first=1, started=100):
    return [{"step": first + at, "loss": y, "_time": started + 10 * (at + 1)} for at, y in enumerate(values)]

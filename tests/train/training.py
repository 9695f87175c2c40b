"""Tiny runs for the trainer's tests: through the command line, or in this process where that is quicker."""

import random
from pathlib import Path

import yaml

from runyard.base.processes import ProcessId
from runyard.recipes import recipe_class
from runyard.spec.job import Job
from runyard.spec.settings import validate
from runyard.spec.values import assign
from runyard.store import checkpoints, records
from runyard.store.metrics import history
from runyard.store.run import Attempt, Run
from runyard.train.engine.attempt import TrainingAttempt
from runyard.train.weights.files import read_tensors
from runyard.train.weights.source import WEIGHTS, Source

GPT2 = recipe_class("gpt2")
TINY = {
    "data": {"tokenizer": "chars"},
    "model": {"layers": 1, "width": 16, "heads": 2, "context": 8, "dropout": 0.2},
    "train": {"steps": 30, "batch_size": 6, "micro_batch_size": 4, "log_every": 4, "eval_every": None},
    "optim": {"lr": 0.01, "schedule": "cosine", "warmup_steps": 5, "schedule_steps": 30, "weight_decay": 0.1},
}


def prose(words=300, seed=0):
    chooser = random.Random(seed)
    vocabulary = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dogs.\n"]
    return " ".join(chooser.choices(vocabulary, k=words))


def changed(config, changes):
    for key, value in changes.items():
        config = assign(config, key, value)
    return config


def tiny_job(runyard, changes=None):
    """Write `job.yaml` and its text into the project."""
    runyard.write("book.txt", prose())
    config = changed(TINY, {"data.train": "book.txt", **(changes or {})})
    runyard.write("job.yaml", yaml.safe_dump({"recipe": "gpt2", "config": config, "resources": {"cpus": 1}}))
    return "job.yaml"


def stored(runyard, number):
    return Run(runyard.home / str(number))


def steps_saved(run):
    return [checkpoint.step for checkpoint in checkpoints.checkpoints(run)]


def contents(folder: Path):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def untimed(run):
    timed = ("tokens_per_s", "gpu/")
    return [{name: row[name] for name in row if not name.startswith(timed)} for row in history(run)]


def ending(run):
    """Every byte of the last checkpoint, and the metric history."""
    return contents(checkpoints.choose(run, "last").path), untimed(run)


def weights_of(run, at="last"):
    return tensors_of(run, WEIGHTS, at)


def tensors_of(run, file, at="last"):
    paths = Source.of(checkpoints.choose(run, at)).tensor_files(file)
    return {name: tensor.clone() for name, tensor in read_tensors(paths)}


class InProcess:
    """A run whose attempts are made and trained here, without a launcher."""

    def __init__(self, home: Path, recipe, config):
        self.recipe, self.config = recipe, config
        self.run = Run(home / str(len(list(home.glob("[0-9]*"))) + 1))
        self.run.path.mkdir(parents=True)
        self.run.write_record(records.RunRecord(id=self.run.id, created=0, job=self._job()))

    def train(self, changes=None, stop_at=None, threads=1):
        """One more attempt, interrupted once it has finished the step `stop_at`."""
        self.training = training = TrainingAttempt(self.next_attempt(changes, threads), self.recipe)
        self.finished = training.run(lambda: stop_at is not None and training.progress.step >= stop_at)
        return self

    def next_attempt(self, changes=None, threads=1):
        self.config = changed(self.config, changes or {})
        attempt = Attempt(self.run, len(self.run.attempts()) + 1)
        attempt.path.mkdir()
        records.write(
            attempt.path / "request.json", records.Request(job=self._job(), submitted=0, launcher="")
        )
        attempt.claim_start(records.Start(supervisor=ProcessId("here", 1, 0), time=0, threads=threads))
        return attempt

    def _job(self):
        config = validate(self.recipe.Config, self.config).model_dump(mode="json")
        return Job(name="test", directory="/", recipe="test", config=config)

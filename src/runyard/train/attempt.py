"""One attempt at a run: find where it stands, set the trainer up there, record the choices, and train."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.base.units import count
from runyard.optim.schedules import DECAYING
from runyard.spec.secrets import Secrets
from runyard.store import checkpoints
from runyard.store.metrics import MetricsWriter
from runyard.store.records import Training
from runyard.store.run import Attempt
from runyard.train import saving
from runyard.train.hardware import Hardware, choose_hardware
from runyard.train.learner import Learner
from runyard.train.loop import Loop
from runyard.train.progress import Progress
from runyard.train.recipe import Recipe
from runyard.train.setup import changed_data, evaluation_interval, open_recipe, total_steps


class TrainingAttempt:
    """Creating one writes nothing in the run, so it may be cut short at any moment."""

    def __init__(self, attempt: Attempt, recipe_class: type[Recipe[Any]]) -> None:
        self.attempt = attempt
        record = attempt.run.record()
        checkpoint = checkpoints.newest_whole(attempt.run)
        if checkpoint is None and record.parent is not None and record.parent.step is not None:
            raise RunyardError(f"this fork has no whole checkpoint; fork run {record.parent.id} again.")
        settings = Secrets.from_environment().reveal(attempt.request().job.config)
        self.recipe = open_recipe(recipe_class, settings, checkpoint)
        if changed := changed_data(record.data, self.recipe.prepare()):
            raise UserError(
                f"{' and '.join(changed)} changed since run {record.id} was made. Restore the data, "
                f"or train on it as it is now with: runyard fork {record.id}"
            )
        self.total_steps = total_steps(self.recipe, checkpoint.step if checkpoint else 0)
        self.earlier, self.hardware = self._choose_hardware()
        self.hardware.activate()
        self.learner = Learner(self.recipe, self.hardware)
        self.progress = Progress(optimizer=self.recipe.config.optim.name)
        if checkpoint is not None:
            self.progress = saving.restore(checkpoint.path, self.learner)
            if (
                checkpoint.is_inherited
                and self.progress.step >= self.total_steps
                and self.progress.evaluation()
            ):
                self.progress.evaluations.pop()  # a fork that takes no step is there to be evaluated

    def run(self, interrupted: Callable[[], bool]) -> bool:
        """Returns whether the run is finished."""
        training = self._training()
        self.attempt.write_training(training)
        self._introduce(training)
        with MetricsWriter(self.attempt) as metrics:
            finished = Loop(
                self.attempt,
                self.learner,
                self.progress,
                metrics,
                total_steps=self.total_steps,
                eval_every=training.choices["eval_every"],
                interrupted=interrupted,
            ).run()
        if finished:
            self._point_to_best()
        else:
            saved = ", which is saved" if self.progress.step else ""
            notice(f"Interrupted at step {self.progress.step}{saved}.")
        return finished

    def _choose_hardware(self) -> tuple[Training | None, Hardware]:
        """Also returns the record of the last attempt that trained."""
        start = self.attempt.start()
        earlier, reusable = None, {}
        for other in self.attempt.run.attempts():
            if 0 < other.number < self.attempt.number and (training := other.training()) is not None:
                earlier, reusable = training, dict(training.choices)
                if other.request().job.resources.cpus != self.attempt.request().job.resources.cpus:
                    reusable.pop("threads", None)  # the user asked for another number
        return earlier, choose_hardware(self.recipe.config.train, start.threads if start else None, reusable)

    def _training(self) -> Training:
        optim = self.recipe.config.optim
        decays = optim.schedule in DECAYING
        arithmetic = {
            **dataclasses.asdict(self.hardware),
            "processor": self.hardware.processor(),
            "torch": str(torch.__version__),
            "compile": self.recipe.config.train.compile,
            "micro_batch_size": self.learner.micro_batch_size,
            "schedule_steps": (optim.schedule_steps or self.total_steps) if decays else None,
        }
        inexact = []
        if self.earlier is not None and self.progress.step > 0:
            before = self.earlier.choices
            inexact = self.earlier.inexact + [
                f"{name} changed from {before[name]} to {value} at step {self.progress.step}"
                for name, value in arithmetic.items()
                if before.get(name, value) != value
            ]
        return Training(
            start_step=self.progress.step,
            total_steps=self.total_steps,
            choices={**arithmetic, "eval_every": evaluation_interval(self.recipe, self.total_steps)},
            inexact=inexact,
        )

    def _introduce(self, training: Training) -> None:
        parameters = sum(weight.numel() for weight in self.learner.weights.trained.values())
        hardware = self.hardware
        epochs = self.total_steps and self.total_steps / self.recipe.steps_per_epoch()
        notice(
            f"{parameters:,} parameters on {hardware.device} in {hardware.precision}, "
            f"{count(hardware.threads, 'thread')}; {self.total_steps:,} steps "
            f"({epochs:,.2f} epochs)"
        )
        if training.start_step:
            notice(f"Continuing from the checkpoint at step {training.start_step}.")
        for reason in training.inexact:
            notice(f"warning: this run will not match an unbroken one bit for bit: {reason}.")

    def _point_to_best(self) -> None:
        best = checkpoints.best(self.attempt.run)
        if best is not None and best.step != self.progress.step:
            notice(
                f"valid/{self.recipe.metric} was best at step {best.step}, so the model may have overfitted "
                "since. `--at best` uses that checkpoint."
            )

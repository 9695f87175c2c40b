"""One attempt at a run: find where it stands, set the trainer up there, record the choices, and train."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch

from runyard.base.console import notice
from runyard.base.errors import OutOfMemory, RunyardError, UserError
from runyard.base.processes import visible_gpus
from runyard.base.pulse import pulse
from runyard.base.units import count, format_size
from runyard.data.hub import pin_revisions, revisions_read
from runyard.data.hub_watch import revisions_opened
from runyard.optim.schedules import DECAYING
from runyard.spec.goals import Goal
from runyard.spec.secrets import Secrets
from runyard.spec.settings import validate
from runyard.store import checkpoints, remote
from runyard.store.checkpoints import Checkpoint
from runyard.store.metrics import MetricsWriter
from runyard.store.pins import Pins
from runyard.store.records import Training
from runyard.store.run import Attempt
from runyard.store.sources import Declaration, declare
from runyard.train import memory
from runyard.train.config import ParallelConfig
from runyard.train.device.hardware import choose_hardware
from runyard.train.engine.checkpoint import restore
from runyard.train.engine.loop import Loop
from runyard.train.engine.xla_trainer import trainer_class
from runyard.train.parallel.group import RankGroup, join_group
from runyard.train.parallel.layout import Layout
from runyard.train.recipe import Recipe
from runyard.train.setup import changed_data, evaluation_interval, open_recipe, saved_progress, total_steps
from runyard.train.starts import find_starts

_PATIENCE_AFTER_A_SIGNAL_SECONDS = 20.0
_NOT_DETERMINISTIC = "train.deterministic is false"
_HOPELESS = 1.5  # an estimate this many times the memory is beyond its error


class TrainingAttempt:
    """Creating one writes nothing in the run, so it may be cut short at any moment."""

    def __init__(self, attempt: Attempt, recipe_class: type[Recipe[Any]]) -> None:
        self.attempt = attempt
        record = attempt.run.record()
        settings = Secrets.from_environment().reveal(attempt.request().job.config)
        config = validate(recipe_class.Config, settings)
        train = config.train
        self.earlier, reusable = self._earlier_choices()
        start = attempt.start()
        has_gpus = bool((start and start.gpus) or record.job.resources.gpus or visible_gpus())
        hardware = choose_hardware(train, start.threads if start else None, reusable, was_given_gpus=has_gpus)
        join_group(hardware.device)
        # XLA divides the work itself, and its ranks are hosts.
        parallel = None if hardware.device == "xla" else config.parallel
        self.layout = layout = Layout(parallel, RankGroup.everyone())
        precision = layout.world.from_first(lambda: hardware.precision)  # nodes may differ
        self.hardware = dataclasses.replace(hardware, precision=precision)
        self.resumed = checkpoint = self._newest_checkpoint()
        if checkpoint is None and record.parent is not None and record.parent.step is not None:
            raise RunyardError(f"this fork has no undamaged checkpoint; fork run {record.parent.id} again.")
        # Listed before the download, so that whoever takes the folder over meanwhile counts as a stranger.
        takes_over = checkpoint is None and train.continues_model_dir and layout.is_leader
        self._predecessors = remote.writers_of(train.model_dir) if train.model_dir and takes_over else []
        pin_revisions(record.revisions)
        if checkpoint is None:
            settings = find_starts(recipe_class.Config, settings, Pins.of(attempt.run)).settings
        self.recipe = open_recipe(recipe_class, settings, checkpoint)
        if changed := changed_data(record.data, self.recipe.prepare()):
            raise UserError(
                f"{' and '.join(changed)} changed since run {record.id} was made. Restore the data, "
                f"or train on it as it is now with: runyard fork {record.id}"
            )
        self.progress = saved_progress(self.recipe, is_own=checkpoint is not None)
        self.total_steps = total_steps(self.recipe, self.progress)
        if (
            train.patience is not None
            and self.total_steps
            and layout.is_leader
            and not self.recipe.size("valid")
        ):
            notice("warning: train.patience has no effect without validation data; add data.valid.")
        self.hardware.activate(
            saves_memory=train.activation_checkpointing or layout.is_sharded,
            deterministic=train.deterministic,
        )
        self._check_memory()
        may_compile = reusable.get("compile", True)
        self.trainer = trainer_class(self.hardware)(self.recipe, self.hardware, layout, may_compile)
        restore(self.trainer, self.progress)
        self.recipe.before_training(self.trainer.infer, range(self.progress.step, self.total_steps))
        if train.micro_batch_size == "auto":
            self.trainer.micro_batch_size = reusable.get("micro_batch_size") or self._fitting_micro_batch()
        self._lost: list[str] = []
        if (source := self.recipe.source) is not None and source.continued:  # after any trial passes
            is_alone = layout.world.size == 1
            self._lost = self.trainer.loose_state.restore(source, self.hardware.device, is_alone=is_alone)
        is_anothers = checkpoint is None or checkpoint.is_inherited
        if is_anothers and self.progress.step >= self.total_steps and self.progress.evaluation():
            self.progress.evaluations.pop()  # a fork that takes no step is there to be evaluated

    def run(self, interrupted: Callable[[], bool]) -> bool:
        """Returns whether the run is finished."""
        training, is_leader = self._training(), self.layout.is_leader
        if is_leader:
            self.attempt.write_training(training)
            self._record_revisions()
            goal: Goal = "maximize" if self.recipe.higher_is_better else "minimize"
            names = (f"{split}/{self.recipe.metric}" for split in ("valid", "test"))
            declare(self.attempt, (Declaration(name=name, goal=goal) for name in names))
        self._introduce(training)
        writer = MetricsWriter if is_leader else lambda _: contextlib.nullcontext()
        with self._mirrored(interrupted) as mirror, writer(self.attempt) as metrics:
            loop = Loop(
                self.attempt,
                self.trainer,
                self.progress,
                metrics,
                total_steps=self.total_steps,
                eval_every=training.choices["eval_every"],
                interrupted=interrupted,
                resumed=self.resumed,
                mirror=mirror,
            )
            finished = loop.run()
        if finished and self.progress.step < self.total_steps:
            reached = f"step {self.progress.step:,} of {self.total_steps:,}"
            rule = "train.patience" if loop.is_out_of_patience() else "the recipe's rule on its evaluations"
            notice(f"Stopped early at {reached}, by {rule}.")
        if finished and is_leader:
            self.recipe.write_output(self.attempt.run)
            self._point_to_best()
        elif not finished:
            saved = ", which is saved" if self.progress.step else ""
            notice(f"Interrupted at step {self.progress.step}{saved}.")
        return finished

    @contextlib.contextmanager
    def _mirrored(self, interrupted: Callable[[], bool]) -> Iterator[remote.Mirror | None]:
        train = self.recipe.config.train
        if not train.model_dir or not self.layout.is_leader:
            yield None
            return
        remote.remember(self.attempt.path, self._predecessors)
        mirror = remote.Mirror(self.attempt, train.model_dir, train.keep_checkpoints)
        try:
            yield mirror
        except Exception:
            with contextlib.suppress(RunyardError):  # the first failure is the one to report
                mirror.finish(patience=0)
            raise
        pulse("save")
        if interrupted():
            mirror.finish(patience=_PATIENCE_AFTER_A_SIGNAL_SECONDS)
        else:
            mirror.finish()

    def _record_revisions(self) -> None:
        """Those that a user's own recipe has loaded. No later submission could tell that it has the same."""
        record, opened = self.attempt.run.record(), revisions_opened()
        if not record.job.has_own_recipe:
            return
        revisions = opened | (record.revisions if self.resumed else revisions_read())
        if revisions != record.revisions:
            self.attempt.ensure_newest()
            self.attempt.run.write_record(msgspec.structs.replace(record, revisions=revisions, identity=""))

    def _newest_checkpoint(self) -> Checkpoint | None:
        """One rank verifies it for all."""

        def find() -> tuple[str, int] | None:
            found = checkpoints.newest_whole(self.attempt.run)
            return (str(found.path.relative_to(self.attempt.run.path)), found.step) if found else None

        place = self.layout.world.from_first(find)
        return place and Checkpoint(self.attempt.run.path / place[0], place[1])

    def _earlier_choices(self) -> tuple[Training | None, dict[str, Any]]:
        """The record of the last attempt that trained, and those of its choices that still hold."""
        job = self.attempt.request().job
        for other in reversed(self.attempt.run.attempts()):
            if 0 < other.number < self.attempt.number and (training := other.training()) is not None:
                before, reusable = other.request().job, dict(training.choices)
                was, now = before.resources, job.resources
                if (was.cpus, was.processes or 1) != (now.cpus, now.processes or 1):
                    reusable.pop("threads", None)  # the user asked for another number
                if before.config["train"]["compile"] != job.config["train"]["compile"]:
                    reusable.pop("compile", None)
                was_auto = before.config["train"]["micro_batch_size"] == "auto"
                same_layout = before.config.get("parallel") in (None, job.config.get("parallel"))
                if not (was_auto and same_layout and was.memory == now.memory):
                    reusable.pop("micro_batch_size", None)
                return training, reusable
        return None, {}

    def _check_memory(self) -> None:
        """Linux kills a process that takes too much, and then it can say nothing."""
        estimate = self.recipe.config.estimate(self.hardware.precision)
        if estimate is None or self.hardware.device != "cpu" or not self.total_steps:
            return
        total = memory.total_memory() // memory.local_ranks()
        needer = "each rank" if self.layout.world.size > 1 else "this run"
        sizes = f"{needer} needs about {format_size(estimate.memory)}, and there are {format_size(total)}"
        if estimate.memory > _HOPELESS * total:
            raise OutOfMemory(f"out of memory: {sizes}. {memory.REMEDY}")
        if estimate.memory > total:
            notice(f"warning: {sizes}, so it may run out of memory. {memory.REMEDY}")

    def _fitting_micro_batch(self) -> int:
        from runyard.train.engine.micro_batch import choose_micro_batch

        if not self.total_steps:
            return 1
        with torch.compiler.set_stance("force_eager"):
            size = choose_micro_batch(
                self.trainer, self.hardware.device, self.attempt.request().job.resources.memory
            )
        notice(f"train.micro_batch_size=auto chose {size}.")
        return size

    def _training(self) -> Training:
        optim = self.recipe.config.optim
        has_schedule = optim.schedule in DECAYING or self.recipe.follows_schedule
        arithmetic = {
            **dataclasses.asdict(self.hardware),
            "processor": self.hardware.processor(),
            "torch": str(torch.__version__),
            "compile": self.trainer.is_compiled,
            "layout": self.layout.config.describe(),
            "micro_batch_size": self.trainer.micro_batch_size,
            "schedule_steps": (optim.schedule_steps or self.total_steps) if has_schedule else None,
        }
        inexact = []
        if self.earlier is not None and self.progress.step > 0:
            before = {"layout": ParallelConfig().describe(), **self.earlier.choices}
            inexact = self.earlier.inexact + [
                f"{name} changed from {before[name]} to {value} at step {self.progress.step}"
                for name, value in arithmetic.items()
                if before.get(name, value) != value and (name != "schedule_steps" or before[name] is not None)
            ]
            if self.trainer.is_compiled and not self.recipe.fixed_shapes:
                inexact.append(f"blocks were compiled again for other shapes at step {self.progress.step}")
        if self._lost:
            inexact.append(
                f"the model's {', '.join(self._lost[:3])} was not restored at step {self.progress.step}"
            )
        recorded = self.attempt.run.record().revisions if self.resumed else {}
        inexact += [
            f"{name} changed from revision {recorded[name]} to {commit} at step {self.progress.step}"
            for name, commit in revisions_opened().items()
            if recorded.get(name, commit) != commit
        ]
        if not self.recipe.config.train.deterministic and _NOT_DETERMINISTIC not in inexact:
            inexact.append(_NOT_DETERMINISTIC)
        return Training(
            start_step=self.progress.step,
            total_steps=self.total_steps,
            choices={**arithmetic, "eval_every": evaluation_interval(self.recipe, self.total_steps)},
            inexact=inexact,
        )

    def _introduce(self, training: Training) -> None:
        weights = self.trainer.placement.skeleton.parameters()
        parameters = sum(weight.numel() for weight in weights if weight.requires_grad)
        hardware = self.hardware
        epochs = self.total_steps and self.total_steps / self.recipe.steps_per_epoch()
        notice(
            f"{parameters:,} parameters on {hardware.device} in {hardware.precision}, "
            f"{count(hardware.threads, 'thread')}; {self.total_steps:,} steps "
            f"({epochs:,.2f} epochs)"
        )
        if self.total_steps and self.total_steps == self.recipe.step_limit():
            notice(f"The recipe's limit on epochs ends the run at step {self.total_steps:,}.")
        if (world := self.layout.world).size > 1:
            notice(f"Rank {world.index} of {world.size}: {self.layout.config.describe()}.")
        elif (self.layout.config.data or 1) > 1:
            notice(f"One process drives {self.layout.config.describe()}, a device for each.")
        if training.start_step:
            notice(f"Continuing from the checkpoint at step {training.start_step}.")
        optim = self.recipe.config.optim
        end = training.choices["schedule_steps"]
        if optim.schedule in DECAYING and end < self.total_steps and not optim.final_lr_fraction:
            notice(
                f"warning: the learning rate is 0 from step {end:,} (optim.schedule_steps), so later steps "
                "change no weights."
            )
        for reason in training.inexact:
            notice(f"warning: this run will not match an unbroken one bit for bit: {reason}.")

    def _point_to_best(self) -> None:
        best = checkpoints.best(self.attempt.run)
        if best is not None and best.step != self.progress.step:
            notice(
                f"valid/{self.recipe.metric} was best at step {best.step}, so the model may have overfitted "
                "since. `--at best` uses that checkpoint."
            )

"""The training loop: step, log, evaluate, save."""

import contextlib
import math
import time
from collections.abc import Callable

from torch import Tensor

from runyard.base.console import notice
from runyard.base.errors import Diverged, UserError, did_you_mean
from runyard.base.pulse import pulse
from runyard.base.units import format_duration
from runyard.optim.schedules import rate_factor
from runyard.store import checkpoints
from runyard.store.checkpoints import Checkpoint
from runyard.store.metrics import MetricsWriter
from runyard.store.remote import Mirror
from runyard.store.run import Attempt
from runyard.store.samples import write_samples
from runyard.train.config import RecipeConfig
from runyard.train.device import xla
from runyard.train.device.gpu_metrics import gpu_metrics
from runyard.train.engine.prefetch import Prefetch
from runyard.train.engine.saver import Saver
from runyard.train.engine.trainer import Trainer, warn_about
from runyard.train.patience import patience_is_spent
from runyard.train.progress import PATIENCE, LossScale, Progress


class Loop:
    """Every rank runs it, and all decide alike. Only the leader has `metrics` and a `mirror`."""

    def __init__(
        self,
        attempt: Attempt,
        trainer: Trainer,
        progress: Progress,
        metrics: MetricsWriter | None,
        *,
        total_steps: int,
        eval_every: int | None,
        interrupted: Callable[[], bool],
        resumed: Checkpoint | None,
        mirror: Mirror | None,
    ) -> None:
        self.attempt, self.trainer, self.progress, self.metrics = attempt, trainer, progress, metrics
        self.total_steps, self.eval_every, self.interrupted = total_steps, eval_every, interrupted
        self.resumed, self.mirror = resumed, mirror
        self.recipe = trainer.recipe
        self.config: RecipeConfig = trainer.recipe.config
        self._unread: list[tuple[int, dict[str, Tensor]]] = []
        self._world = trainer.layout.world
        self._best_score = self._world.from_first(lambda: checkpoints.best_score(attempt.run))
        self._is_saved, self._saved_at = False, time.monotonic()
        self._saver = Saver(attempt, trainer, metrics, mirror)
        reserved = attempt.request().job.resources.memory
        self._prefetch = Prefetch(trainer, total_steps, reserved, self._saver.is_busy)
        self._speed = _Speed()
        self._heard: list[bool] | None = None  # all ranks' `_flags`, if a step has only just brought them

    def run(self) -> bool:
        """Train to the end and return True, or save and return False once interrupted."""
        with contextlib.closing(self._saver), contextlib.closing(self.trainer.loader):
            return self._run()

    def _run(self) -> bool:
        # An evaluation may be due.
        self._close_step(is_saved=self.resumed is not None and self.progress.step > 0)
        self._saver.wait()
        if self.mirror and self.resumed and self._is_saved:
            self.mirror.upload(self.resumed)  # does nothing if this step has just been saved again
        while not self._is_last_step():
            # Signals and clocks differ between ranks, and they must stop and save at the same step.
            is_stopping, is_overdue = self._heard or self._world.any_of(self._flags())
            if is_stopping:
                break
            if is_overdue:
                self._save()
                continue
            self.attempt.ensure_newest()
            self._saver.check()
            if self.mirror:
                self.mirror.check()
            self._train_step()
            self._close_step(is_saved=False)
        if self.progress.step > 0 and not self._is_saved:
            self._save(is_stopping=True)
        self._saver.wait()
        return self._is_last_step() and not self._splits_due()

    def _train_step(self) -> None:
        started = time.perf_counter()
        rate, skipped = self._rate(), self.progress.loss_scale.skipped if self.progress.loss_scale else 0
        self.progress.step += 1  # first, since the flags that the step carries are about its end
        self._is_saved = False
        values, count = self.trainer.step(self.progress.step - 1, rate, self._flags)
        self._heard = self.trainer.exchange.flags
        if self.progress.tokens is not None:
            self.progress.tokens += float(count)
        self._unread.append((self.progress.step, values))
        if (scale := self.progress.loss_scale) and scale.skipped > skipped:
            self._note_overflow(scale, is_idle="grad_norm" not in values)
        is_log_step = self._every(self.config.train.log_every)
        if is_log_step or self.trainer.hardware.device == "cpu" or self._splits_due():
            self._read_metrics()
        seconds = time.perf_counter() - started
        self._speed.add(count, seconds)
        self._prefetch.after_step(self.progress.step, seconds)
        if is_log_step or self._is_last_step():
            self._log(rate)
        if is_log_step:  # not after an odd last step, so that a lengthened run logs as a longer one would
            self.progress.unlogged.clear()

    def _note_overflow(self, scale: LossScale, *, is_idle: bool) -> None:
        step = self.progress.step
        self.progress.idle_steps += is_idle
        if scale.overflows >= PATIENCE:
            remedy = "train.precision=bf16" if scale.is_dynamic else "train.loss_scale=dynamic"
            raise self._diverged(f"fp16 overflowed in {scale.overflows} updates in a row", step, remedy)
        notice(f"Step {step} overflowed fp16, so its update was skipped. The loss scale is {scale.value:g}.")

    def _close_step(self, *, is_saved: bool) -> None:
        evaluated = self._evaluate()
        self._is_saved = is_saved and not evaluated
        is_due = (
            self._is_last_step()
            or self._every(self.config.train.checkpoint_every)
            or (evaluated and (score := self._score()) is not None and score < self._best_score)
        )
        if is_due and not self._is_saved:
            self._save()

    def _flags(self) -> list[bool]:
        return [self.interrupted(), self._is_overdue()]

    def _is_overdue(self) -> bool:
        minutes = self.config.train.checkpoint_minutes
        has_news = self.progress.step > 0 and not self._is_saved
        return has_news and minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def _every(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step > 0 and self.progress.step % steps == 0

    def _is_last_step(self) -> bool:
        evaluations = self.progress.evaluations
        if self.progress.step >= self.total_steps or self.is_out_of_patience():
            return True
        return bool(evaluations and self.recipe.should_stop(evaluations))

    def is_out_of_patience(self) -> bool:
        key = f"valid/{self.recipe.metric}"
        scores = (row[key] for row in self.progress.evaluations if key in row)
        return patience_is_spent(self.config.train, scores, higher_is_better=self.recipe.higher_is_better)

    def _rate(self) -> float:
        optim = self.config.optim
        scheduled = rate_factor(
            optim.schedule,
            self.progress.step - self.progress.idle_steps + optim.first_update,
            warmup=optim.warmup_steps,
            end=optim.schedule_steps or self.total_steps,
            final=optim.final_lr_fraction,
        )
        evaluations = self.progress.evaluations
        return optim.lr * scheduled * (self.recipe.rate_factor(evaluations) if evaluations else 1.0)

    def _read_metrics(self) -> None:
        """Reading a number waits for the GPU, so there it is put off until a step that needs it."""
        for step, tensors in self._unread:
            values = {name: float(tensor) for name, tensor in tensors.items()}
            for name in ("train/loss", "grad_norm"):
                if not math.isfinite(values.get(name, 0)):
                    raise self._diverged(f"{name} is {_spell(values[name])}", step)
            self.progress.add(values)
        self._unread.clear()

    def _log(self, rate: float) -> None:
        self._read_metrics()
        step, means = self.progress.step, self.progress.means()
        tokens_per_s, seconds_per_step = self._speed.take()
        row = {**means, "lr": rate, "tokens_per_s": tokens_per_s, **xla.metrics()}
        if self.progress.tokens is not None:
            row["tokens"] = round(self.progress.tokens)
        if scale := self.progress.loss_scale:
            row |= {"loss_scale": scale.value, "skipped_updates": scale.skipped}
        if self.trainer.hardware.device == "cuda":
            row |= gpu_metrics(self.trainer.placement.skeleton, tokens_per_s / self._world.size)
        row |= self.recipe.logged(step)
        if self.metrics:
            self.metrics.write(step, row)
        left = format_duration(seconds_per_step * (self.total_steps - step))
        loss = means.get("train/loss", math.nan)  # there is none if every step overflowed
        notice(
            f"step {step}/{self.total_steps}  loss {loss:.4f}  lr {row['lr']:.2e}  "
            f"{tokens_per_s:,.0f} tokens/s  {left} left"
        )

    def _splits_due(self) -> list[str]:
        done = {name.partition("/")[0] for name in self.progress.evaluation() or ()}
        splits = (
            ["valid", "test"] if self._is_last_step() else ["valid"] if self._every(self.eval_every) else []
        )
        return [split for split in splits if split not in done and self.recipe.size(split)]

    def _evaluate(self) -> bool:
        """Returns whether there are new results."""
        evaluated = False
        while splits := self._splits_due():  # validation can end the run, which makes the test due
            self._heard = None
            if (results := self.trainer.evaluate(splits[0], self.interrupted)) is None:
                break
            name = f"{splits[0]}/{self.recipe.metric}"
            if name not in results:
                raise UserError(
                    f"the recipe's metric {name} is not among the evaluation's results. "
                    f"{did_you_mean(name, results)}"
                )
            step = self.progress.step
            if not math.isfinite(results[name]):
                raise self._diverged(f"{name} is {_spell(results[name])}", step)
            if self.progress.evaluation() is None:
                self.progress.evaluations.append({"step": step})
            self.progress.evaluations[-1].update(results)
            if self.metrics:
                self.metrics.write(step, results)
            notice(f"At step {step}: " + "  ".join(f"{key} {value:.6g}" for key, value in results.items()))
            warn_about(self.recipe, splits[0], results, step)
            if splits[0] == "valid" and self.config.train.previews:
                write_samples(self.attempt, step, self.trainer.previews())
            evaluated = True
        return evaluated

    def _score(self) -> float | None:
        value = (self.progress.evaluation() or {}).get(f"valid/{self.recipe.metric}")
        return -value if value is not None and self.recipe.higher_is_better else value

    def _save(self, *, is_stopping: bool = False) -> None:
        self._read_metrics()
        step, score = self.progress.step, self._score()
        self._heard = None
        pulse("save")
        if not all(self._world.gather(self.trainer.weights.are_finite())):
            raise self._diverged("the weights are NaN or infinite", step)
        self._saver.save(self.progress, score, is_last=is_stopping or self._is_last_step())
        self._best_score = min(self._best_score, math.inf if score is None else score)
        self._is_saved, self._saved_at = True, time.monotonic()

    def _diverged(self, what: str, step: int, change: str | None = None) -> Diverged:
        self._saver.wait()
        run = self.attempt.run
        kept = checkpoints.checkpoints(run)
        state = f"The checkpoint at step {kept[-1].step} is kept." if kept else "There is no checkpoint yet."
        fork = f"runyard fork {run.id} {change or f'optim.lr={self.config.optim.lr / 10:g}'}"
        remedy = f"Try: {fork}" if change else f"Try a lower rate: {fork}"
        return Diverged(f"training diverged: {what} at step {step}. {state} {remedy}")


class _Speed:
    """Of the training steps alone, without evaluating and saving."""

    def __init__(self) -> None:
        self._timed: list[tuple[float, float]] = []

    def add(self, count: float, seconds: float) -> None:
        self._timed.append((count, seconds))

    def take(self) -> tuple[float, float]:
        """Tokens a second and seconds a step, since the last call."""
        timed, self._timed = self._timed, []
        seconds = sum(seconds for _, seconds in timed)
        return sum(count for count, _ in timed) / seconds, seconds / len(timed)


def _spell(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"

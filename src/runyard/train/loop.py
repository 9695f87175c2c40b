"""The training loop: step, log, evaluate, save."""

import math
import time
from collections.abc import Callable

from torch import Tensor

from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError, did_you_mean
from runyard.base.units import format_duration
from runyard.optim.schedules import rate_factor
from runyard.store import checkpoints
from runyard.store.checkpoints import Checkpoint
from runyard.store.metrics import MetricsWriter
from runyard.store.remote import Mirror
from runyard.store.run import Attempt
from runyard.store.samples import write_samples
from runyard.train import saving
from runyard.train.config import RecipeConfig
from runyard.train.learner import Learner, warn_about
from runyard.train.progress import Progress


class Diverged(RunyardError):
    pass


class Loop:
    def __init__(
        self,
        attempt: Attempt,
        learner: Learner,
        progress: Progress,
        metrics: MetricsWriter,
        *,
        total_steps: int,
        eval_every: int | None,
        interrupted: Callable[[], bool],
        resumed: Checkpoint | None,
        mirror: Mirror | None,
    ) -> None:
        self.attempt, self.learner, self.progress, self.metrics = attempt, learner, progress, metrics
        self.total_steps, self.eval_every, self.interrupted = total_steps, eval_every, interrupted
        self.resumed, self.mirror = resumed, mirror
        self.recipe = learner.recipe
        self.config: RecipeConfig = learner.recipe.config
        self._unread: list[tuple[int, dict[str, Tensor]]] = []
        self._best_score = checkpoints.best_score(attempt.run)
        self._is_saved, self._saved_at = False, time.monotonic()
        self._speed = _Speed()

    def run(self) -> bool:
        """Train to the end and return True, or save and return False once interrupted."""
        self._close_step(
            is_saved=self.resumed is not None and self.progress.step > 0
        )  # an evaluation may be due
        if self.mirror and self.resumed and self._is_saved:
            self.mirror.upload(self.resumed)  # does nothing if this step has just been saved again
        while not self._is_last_step() and not self.interrupted():
            self.attempt.ensure_newest()
            if self.mirror:
                self.mirror.check()
            self._train_step()
            self._close_step(is_saved=False)
        if self.progress.step > 0 and not self._is_saved:
            self._save()
        return self._is_last_step() and not self._splits_due()

    def _train_step(self) -> None:
        started = time.perf_counter()
        rate = self._rate()
        values, count = self.learner.step(self.progress.step, rate)
        self.progress.step += 1
        if self.progress.tokens is not None:
            self.progress.tokens += float(count)
        self._unread.append((self.progress.step, values))
        is_log_step = self._every(self.config.train.log_every)
        if is_log_step or values["train/loss"].is_cpu or self._splits_due():
            self._read_metrics()
        self._speed.add(count, time.perf_counter() - started)
        if is_log_step or self._is_last_step():
            self._log(rate)
        if is_log_step:  # not after an odd last step, so that a lengthened run logs as a longer one would
            self.progress.unlogged.clear()

    def _close_step(self, *, is_saved: bool) -> None:
        evaluated = self._evaluate()
        self._is_saved = is_saved and not evaluated
        minutes = self.config.train.checkpoint_minutes
        is_due = (
            self._is_last_step()
            or self._every(self.config.train.checkpoint_every)
            or (minutes is not None and time.monotonic() - self._saved_at > 60 * minutes)
            or (evaluated and (score := self._score()) is not None and score < self._best_score)
        )
        if is_due and not self._is_saved:
            self._save()

    def _every(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step > 0 and self.progress.step % steps == 0

    def _is_last_step(self) -> bool:
        evaluations = self.progress.evaluations
        return self.progress.step >= self.total_steps or bool(
            evaluations and self.recipe.should_stop(evaluations)
        )

    def _rate(self) -> float:
        optim = self.config.optim
        scheduled = rate_factor(
            optim.schedule,
            self.progress.step,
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
                if not math.isfinite(values[name]):
                    raise self._diverged(f"{name} is {_spell(values[name])}", step)
            self.progress.add(values)
        self._unread.clear()

    def _log(self, rate: float) -> None:
        self._read_metrics()
        step, means = self.progress.step, self.progress.means()
        tokens_per_s, seconds_per_step = self._speed.take()
        row = {**means, "lr": rate, "tokens_per_s": tokens_per_s}
        if self.progress.tokens is not None:
            row["tokens"] = round(self.progress.tokens)
        row |= self.recipe.logged(step)
        self.metrics.write(step, row)
        left = format_duration(seconds_per_step * (self.total_steps - step))
        notice(
            f"step {step}/{self.total_steps}  loss {means['train/loss']:.4f}  lr {row['lr']:.2e}  "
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
            if (results := self.learner.evaluate(splits[0], self.interrupted)) is None:
                break
            name = f"{splits[0]}/{self.recipe.metric}"
            if name not in results:
                raise UserError(f"the recipe's metric {name} is not a result. {did_you_mean(name, results)}")
            step = self.progress.step
            if not math.isfinite(results[name]):
                raise self._diverged(f"{name} is {_spell(results[name])}", step)
            if self.progress.evaluation() is None:
                self.progress.evaluations.append({"step": step})
            self.progress.evaluations[-1].update(results)
            self.metrics.write(step, results)
            notice(f"At step {step}: " + "  ".join(f"{key} {value:.6g}" for key, value in results.items()))
            warn_about(self.recipe, splits[0], results, step)
            if splits[0] == "valid" and self.config.train.previews:
                write_samples(self.attempt, step, self.learner.previews())
            evaluated = True
        return evaluated

    def _score(self) -> float | None:
        value = (self.progress.evaluation() or {}).get(f"valid/{self.recipe.metric}")
        return -value if value is not None and self.recipe.higher_is_better else value

    def _save(self) -> None:
        self._read_metrics()
        if not self.learner.weights.are_finite():
            raise self._diverged("the weights are NaN or infinite", self.progress.step)
        self.metrics.sync()
        score = self._score()
        with checkpoints.publishing(self.attempt, self.progress.step, score) as folder:
            saving.save(folder, self.learner, self.progress)
        if self.mirror:
            step = self.progress.step
            self.mirror.upload(Checkpoint(checkpoints.folder_for(self.attempt.path, step), step))
        checkpoints.prune(self.attempt, self.config.train.keep_checkpoints)
        self._best_score = min(self._best_score, math.inf if score is None else score)
        self._is_saved, self._saved_at = True, time.monotonic()

    def _diverged(self, what: str, step: int) -> Diverged:
        run = self.attempt.run
        kept = checkpoints.checkpoints(run)
        state = f"The checkpoint at step {kept[-1].step} is kept." if kept else "There is no checkpoint yet."
        remedy = f"runyard fork {run.id} optim.lr={self.config.optim.lr / 10:g}"
        return Diverged(f"training diverged: {what} at step {step}. {state} Try a lower rate: {remedy}")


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

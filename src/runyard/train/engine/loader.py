"""Gives each training draw its batch: one that a loading process has built ahead, or else one built now.

Those processes only ever save time. Whatever they fail to deliver, for any reason, the trainer builds
itself, so a recipe's errors are raised where and when they would be without them.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, cast

from torch import Tensor, nn

from runyard.base.console import notice
from runyard.data.order import derive_seed
from runyard.train.batches import Batch, Draw
from runyard.train.device.hardware import seed_generators, seed_host_generators
from runyard.train.device.precision import Precision
from runyard.train.engine.loading_process import LoadingProcess, Unsendable
from runyard.train.recipe import Recipe

_Batches = dict[Hashable, Batch]


class ModelWanted(BaseException):
    """Not an Exception, which a recipe might catch."""


class _Absent:
    def __getattribute__(self, name: str) -> NoReturn:
        raise ModelWanted

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ModelWanted


def absent_model() -> nn.Module:
    """For `Recipe.batch` where the model is divided or in another process. Any use raises `ModelWanted`."""
    return cast(nn.Module, _Absent())


def seed_for(draw: Draw, purpose: str, seed: Callable[[int], None] = seed_generators) -> None:
    seed(derive_seed(draw.seed, draw.stream, draw.positions[0], purpose))


class Loader:
    def __init__(self, recipe: Recipe[Any], precision: Precision) -> None:
        self._recipe, self._precision = recipe, precision
        self.processes: list[LoadingProcess] = []
        self._asked: dict[int | None, tuple[LoadingProcess, Future[_Batches]]] = {}  # by step
        self._patience = 0.0
        self._seconds = self._busy_seconds = 0.0

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        started, was_busy = time.perf_counter(), time.thread_time()
        batch = self._built_ahead(draw)
        if batch is None:
            seed_for(draw, "batch")
            batch = self._recipe.batch(draw, model)
        self._seconds += time.perf_counter() - started
        self._busy_seconds += time.thread_time() - was_busy
        return batch

    def take_times(self) -> tuple[float, float]:
        """The seconds spent in `batch` since the last call, and those of them on a processor."""
        times, self._seconds, self._busy_seconds = (self._seconds, self._busy_seconds), 0.0, 0.0
        return times

    def start(
        self, count: int, draws_of: Callable[[int], list[Draw]], changing: Sequence[Tensor], patience: float
    ) -> None:
        """`draws_of` gives this rank's passes in a step. A process gets `patience` seconds to deliver."""
        self._patience = patience
        try:
            for _ in range(count):
                self.processes.append(LoadingProcess(lambda step: self._build(draws_of, step), changing))
        except OSError as error:
            notice(f"warning: could not start a loading process: {error.strerror}. Training goes on.")

    def look_ahead(self, step: int, end: int) -> None:
        """Before `step`, ask for it and for one more step than there are processes."""
        wanted = range(step, min(step + len(self.processes) + 2, end)) if self.processes else ()
        self._asked = {each: self._asked.get(each) or self._ask(each) for each in wanted}

    def close(self) -> None:
        self._asked.clear()
        while self.processes:
            self.processes.pop().close()

    def _ask(self, step: int) -> tuple[LoadingProcess, Future[_Batches]]:
        process = self.processes[step % len(self.processes)]
        return process, process.ask(step)

    def _built_ahead(self, draw: Draw) -> Batch | None:
        if draw.step not in self._asked:
            return None
        process, answer = self._asked[draw.step]
        try:
            return answer.result(self._patience).pop(_key(draw), None)
        except Unsendable as error:
            notice(f"warning: batches cannot be built ahead: {error}. Training goes on without that.")
            self.close()
        except Exception as error:
            self._dismiss(process, error)
        return None

    def _dismiss(self, process: LoadingProcess, error: Exception) -> None:
        self.processes.remove(process)
        self._asked = {step: asked for step, asked in self._asked.items() if asked[0] is not process}
        code = process.close()
        if isinstance(error, TimeoutError):
            fate = f"sent nothing for {self._patience:.0f} seconds"
        elif isinstance(error, EOFError | ConnectionError):
            fate = f"was ended by signal {-code}" if code < 0 else "ended"
        else:
            fate = f"sent what could not be read ({error})"
        notice(f"warning: the loading process {process.pid} {fate}. Training goes on without it.")

    def _build(self, draws_of: Callable[[int], list[Draw]], step: int) -> _Batches:
        """In a loading process."""
        batches: _Batches = {}
        with contextlib.suppress(Exception):
            for draw in draws_of(step):
                with contextlib.suppress(ModelWanted), self._precision.products():
                    seed_for(draw, "batch", seed_host_generators)
                    batch = self._recipe.batch(draw, absent_model())
                    batches[_key(draw)] = dataclasses.replace(batch, inputs=batch.on("cpu"))
        return batches


def _key(draw: Draw) -> Hashable:
    return draw.stream, draw.seed, tuple(map(int, draw.ids)), tuple(map(int, draw.positions))

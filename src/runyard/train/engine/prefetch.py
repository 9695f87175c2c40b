"""`train.data_workers`: decides, from the time that steps take, whether to start loading processes."""

import math
import statistics
import sys
from collections.abc import Callable

import psutil
from torch import Tensor, nn

from runyard.base.console import notice
from runyard.base.processes import usable_cpus
from runyard.base.units import count
from runyard.train import memory
from runyard.train.engine.trainer import Trainer
from runyard.train.setup import has_pure_batches

_TIMED_STEPS = 3
_LEAST_SECONDS = 0.002  # a step; handing batches over costs a fraction of this
_LEAST_SHARE, _LEAST_GAIN_SECONDS = 0.03, 2.0
_HINT_SHARE, _HINT_GAIN_SECONDS = 0.2, 60.0
_MOST_PROCESSES = 8
_HEADROOM = 1.25
_PATIENCE_SECONDS = 60.0


class Prefetch:
    """Each rank decides for itself, once. No process starts before the first step has filled any caches."""

    def __init__(
        self, trainer: Trainer, end: int, reserved: int | None, is_saving: Callable[[], bool]
    ) -> None:
        self._trainer, self._loader = trainer, trainer.loader
        self._end, self._reserved, self._is_saving = end, reserved, is_saving
        self._wanted = trainer.recipe.config.train.data_workers
        self._is_decided = self._wanted == 0 or sys.platform != "linux"  # elsewhere a fork is not safe
        self._is_first_step = True
        self._timed: list[tuple[float, float, float]] = []
        if self._is_decided and self._wanted not in (0, "auto"):
            notice("warning: train.data_workers has an effect only on Linux.")

    def after_step(self, step: int, seconds: float) -> None:
        """`step` steps are finished, and the last of them took `seconds`."""
        if not self._is_decided and step < self._end:
            times = self._loader.take_times()
            # A fork would hold the saved file open, and so its room on the disk. Nor may one rank wait here:
            # it would never hear that another, which is in the next step, has failed to write its part.
            if not self._is_saving():
                self._consider(self._end - step, seconds, *times)
        self._loader.look_ahead(step, self._end)

    def _consider(self, steps_left: int, *times: float) -> None:
        seconds, building, busy = times
        if self._wanted != "auto":
            self._start(self._wanted, building)
            return
        if not self._is_first_step:
            self._timed.append((seconds, building, busy))
        self._is_first_step = False
        if len(self._timed) < _TIMED_STEPS:
            return
        seconds, building, busy = map(statistics.median, zip(*self._timed, strict=True))
        self._timed.clear()
        share, gain = building / seconds, building * steps_left
        if building < _LEAST_SECONDS or share < _LEAST_SHARE or gain < _LEAST_GAIN_SECONDS:
            return
        needed = math.ceil(_HEADROOM * building / max(seconds - building, _LEAST_SECONDS))
        cores = (
            _MOST_PROCESSES if busy < building / 2 else self._spare_cores()
        )  # waiting for files takes none
        if not (processes := min(needed, cores, _MOST_PROCESSES)):
            return
        if has_pure_batches(type(self._trainer.recipe)):
            self._start(min(processes, self._fitting_processes()), building)
        elif share > _HINT_SHARE and gain > _HINT_GAIN_SECONDS:
            self._is_decided = True
            notice(
                f"Building batches takes {share:.0%} of each step. If they depend only on their draws, set "
                f"`pure_batches = True` in {type(self._trainer.recipe).__name__} to have them built ahead."
            )

    def _spare_cores(self) -> int:
        cores, hardware = usable_cpus() // memory.local_ranks(), self._trainer.hardware
        return max(0, cores - hardware.threads) if hardware.device == "cpu" else max(1, cores - 1)

    def _fitting_processes(self) -> int:
        """At worst, each comes to copy all that the trainer holds, but for the training state."""
        held = psutil.Process().memory_info()
        state = {tensor.data_ptr(): tensor.nbytes for tensor in self._changing()}
        each = max(2**27, held.rss - held.shared - sum(state.values()))
        return max(0, memory.free_memory(self._reserved) - memory.below_peak()) // each

    def _start(self, processes: int, building: float) -> None:
        self._is_decided = True
        if not processes:
            notice("There is no memory to spare for a loading process, so batches are not built ahead.")
            return
        patience = _PATIENCE_SECONDS + 20 * building
        self._loader.start(processes, self._trainer.draws_of, self._changing(), patience)
        if started := len(self._loader.processes):
            notice(f"Batches are built ahead by {count(started, 'data worker')}.")

    def _changing(self) -> list[Tensor]:
        """What each step rewrites in the host's memory."""
        trainer = self._trainer
        if trainer.hardware.device != "cpu":
            return []
        tensors = [
            *map(trainer.weights.value, trainer.weights.trained),
            *(weight for weight in trainer.model.parameters() if weight.requires_grad),
            *trainer.updater.stored().values(),
        ]
        return [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter)]

"""The trainer on XLA, where one program runs on all the devices of a host or a pod.

Each host has one process. All record the same operations on the same batch, and send their own devices only
those devices' rows. So no host may compute on a device, or read from one, unless all do.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runyard.base.pulse import pulse
from runyard.data.order import derive_seed
from runyard.train.batches import Draw
from runyard.train.config import ParallelConfig
from runyard.train.device import spmd, xla
from runyard.train.device.activation_checkpointing import blocks_of
from runyard.train.device.hardware import Hardware, seed_generators
from runyard.train.engine.loader import seed_for
from runyard.train.engine.optimizer_step import Updater
from runyard.train.engine.trainer import Trainer
from runyard.train.parallel.layout import Layout
from runyard.train.recipe import Recipe, Row
from runyard.train.weights.masters import Weights


def trainer_class(hardware: Hardware) -> type[Trainer]:
    return XlaTrainer if hardware.device == "xla" else Trainer


class _PlacingUpdater(Updater):
    """Moments are divided as their weights are. Left to the compiler, a resumed run's could differ."""

    def update(self, seed: int) -> None:
        super().update(seed)
        self._place()

    def restore(self, moments: Iterable[tuple[str, Tensor]]) -> None:
        super().restore(moments)
        self._place()

    def _place(self) -> None:
        for weight, state in self.optimizer.state.items():
            for moment in state.values():
                if spmd.is_on_xla(moment) and moment.shape == weight.shape:
                    spmd.place(moment, is_sharded=self._recipe.config.parallel.shard)


class XlaTrainer(Trainer):
    _Updater = _PlacingUpdater

    def __init__(
        self, recipe: Recipe[Any], hardware: Hardware, layout: Layout | None = None, may_compile: bool = True
    ) -> None:
        """`layout` is of the hosts. The passes and the update see one rank, which holds everything."""
        hosts = layout or Layout()
        xla.check(recipe.config, type(recipe))
        xla.check_hosts(hosts.world.size)
        hosts.devices = xla.device_count()
        super().__init__(recipe, hardware, Layout(devices=hosts.devices))
        self.layout = hosts
        hosts.config = ParallelConfig(data=hosts.devices, shard=recipe.config.parallel.shard)
        train = recipe.config.train
        if train.micro_batch_size is None:
            self.micro_batch_size = hosts.config.default_micro_batch(train.batch_size)
        xla.run_recorded()  # so that a resumed run's first pass is the same program as any other

    def _arrange_model(self, kept_as: dict[Tensor, torch.dtype], *, is_loaded: bool) -> tuple[Weights, Any]:
        spmd.spread_model(self.model, blocks_of(self.model), is_sharded=self.recipe.config.parallel.shard)
        return super()._arrange_model(kept_as, is_loaded=is_loaded)

    def _rows(
        self,
        draws: Sequence[Draw],
        function: Callable[[Draw, nn.Module], list[Row]],
        interrupted: Callable[[], bool],
    ) -> list[Row] | None:
        rows: list[Row] = []
        with self._evaluating() as model:
            for draw in draws:
                if any(self.layout.world.any_of([interrupted()])):
                    return None
                pulse("evaluate")
                seed_for(draw, "evaluate")
                rows += function(draw, model)
        return rows

    def previews(self) -> Mapping[str, str | bytes]:
        if type(self.recipe).previews is Recipe.previews:
            return {}
        with self._evaluating() as model:
            on_host = spmd.model_on_host(model)
            seed_generators(derive_seed(0, "previews"))
            return self.recipe.previews(on_host) if self.layout.is_leader else {}

"""The optimizer's step. It always sees plain float32 tensors, however they are kept between steps."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from runyard.data.order import derive_seed
from runyard.train.optimizers import build_optimizer, optimizer_tensors, parameter_groups, restore_optimizer
from runyard.train.parallel.placement import Placement
from runyard.train.recipe import Recipe
from runyard.train.weights.masters import HALVES, Weights, placeholder, round_stochastically

_FIRST_MOMENTS = ("exp_avg", "momentum", "momentum_buffer")
_AT_ONCE = 2**24  # elements that a rank widens or gathers for one call of the optimizer


class Updater:
    """An optimizer that looks at whole matrices, such as Muon, cannot work on some of their rows.

    Each such weight and its gradient go to the replica that keeps its state, and the new rows come back.
    """

    def __init__(self, recipe: Recipe[Any], weights: Weights, placement: Placement, precision: str) -> None:
        self._weights, self._placement, self._replicas = weights, placement, placement.layout.replicas
        self._recipe, optim = recipe, recipe.config.optim
        self._gathered = {
            name for name in weights.trained if placement.is_split(name) and not recipe.is_elementwise(name)
        }
        self.targets = {
            name: placeholder(placement.shapes[name], weights.device) if name in self._gathered else weight
            for name, weight in weights.trained.items()
        }
        groups = parameter_groups(
            placement.skeleton,
            self.targets,
            recipe.lr_multiple,
            optim.weight_decay,
            part=recipe.clip_group,
            decay_vectors=optim.decay_vectors,
        )
        with weights.lending_shards():  # an optimizer may note where its weights start
            own = recipe.optimizer(groups, precision) if groups else None  # a stage may have no weights
        self._is_own = own is not None
        self.optimizer = own or build_optimizer(optim, groups, precision)
        self._settings = [dict(group) for group in self.optimizer.param_groups]
        shards = self._replicas.size if placement.layout.is_sharded else 1
        self._at_once = math.inf if own else _AT_ONCE * shards  # a recipe's optimizer may count its calls
        self._first_moment = HALVES.get(optim.first_moment, torch.float32)
        self._is_direct = not (self._gathered or weights.rounding or optim.first_moment in HALVES)

    @torch.no_grad()
    def update(self, seed: int) -> None:
        """`seed` is for stochastic rounding."""
        with self._weights.lending_shards():
            if self._is_direct:
                self.optimizer.step()
            else:
                self._step_in_portions(seed)
        self._weights.finish_update()

    def _step_in_portions(self, seed: int) -> None:
        gradients = self._weights.take_gradients()
        for names in self._portions([name for name in self._placement.owners if name in gradients]):
            for name in names:
                self._open(name, gradients.pop(name))
            self.optimizer.step()
            for name in names:
                self._close(name, seed)

    def has_split_state(self, name: str) -> bool:
        """Whether the moments of this weight that have its shape are divided as it is."""
        return self._placement.is_split(name) and name not in self._gathered

    def stored(self) -> dict[str, Tensor]:
        """This rank's part of the optimizer's state, keyed as in a checkpoint."""
        return optimizer_tensors(self.optimizer, self.targets, self._settings)

    def restore(self, moments: Iterable[tuple[str, Tensor]]) -> None:
        """From whole tensors, keyed as in a checkpoint."""
        restore_optimizer(self.optimizer, self.targets, self._own_part(moments))

    def _own_part(self, moments: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for stored_name, tensor in moments:
            name, _, key = stored_name.rpartition("/")
            if name in self._gathered and not self._placement.is_kept_here(name):
                continue
            if self.has_split_state(name) and tensor.shape == self._placement.shapes[name]:
                tensor = self._replicas.own_rows(tensor)
            if key in _FIRST_MOMENTS:
                tensor = tensor.to(self._first_moment)
            elif tensor.dtype in HALVES.values() and not self._is_own:  # 0.1.0 stored 16-bit weights' so
                tensor = tensor.float()
            yield stored_name, tensor

    def _portions(self, names: list[str]) -> Iterator[list[str]]:
        portion: list[str] = []
        size = 0
        for name in names:
            portion.append(name)
            size += self._placement.shapes[name].numel()
            if size >= self._at_once:
                yield portion
                portion, size = [], 0
        if portion:
            yield portion

    def _open(self, name: str, gradient: Tensor | None) -> None:
        target = self.targets[name]
        value: Tensor | None = self._weights.value(name).float()
        if name in self._gathered:
            value, gradient = (
                self._replicas.gather_rows(part, len(target), self._placement.owners[name])  # type: ignore[arg-type]
                for part in (value, gradient)
            )
        if value is not None:
            target.data, target.grad = value, gradient
            self._convert_first_moment(target, Tensor.float)

    def _close(self, name: str, seed: int) -> None:
        target, is_gathered = self.targets[name], name in self._gathered
        target.grad = None
        # Copies of a weight must round alike, and its shards need not.
        seed = derive_seed(seed, name, self._replicas.index if self._placement.is_split(name) else 0)
        if (dtype := self._first_moment) != torch.float32:  # to nearest, a small moment would never decay
            own_seed = derive_seed(seed, "moment")
            self._convert_first_moment(target, lambda moment: round_stochastically(moment, dtype, own_seed))
        if is_gathered or self._weights.rounding:
            value = (
                self._replicas.scatter_rows(target, self._placement.owners[name]) if is_gathered else target
            )
            self._weights.assign(name, value, seed)
            target.data = placeholder(target.shape, self._weights.device)

    def _convert_first_moment(self, target: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
        state = self.optimizer.state.get(target, {})
        for key in _FIRST_MOMENTS:
            if isinstance(state.get(key), Tensor):
                state[key] = convert(state[key])

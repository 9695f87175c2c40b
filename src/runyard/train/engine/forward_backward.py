"""This rank's share of an update: its micro-batches, each taken forward and backward."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from runyard.base.errors import UserError
from runyard.base.pulse import Phase, pulse
from runyard.train.batches import Batch, Draw, Objective, joint_counts, named_sums
from runyard.train.device import xla
from runyard.train.device.cuda_graphs import Replayer
from runyard.train.device.precision import Precision
from runyard.train.engine.loader import Loader, ModelWanted, absent_model, seed_for
from runyard.train.parallel.exchange import Exchange, Sums
from runyard.train.parallel.pipeline import Pipeline
from runyard.train.parallel.placement import Placement
from runyard.train.recipe import Recipe
from runyard.train.weights.masters import Weights
from runyard.train.weights.modes import Modes


@dataclass
class _Work:
    objective: Objective
    draws: list[Draw]
    batches: list[Batch]
    counted: int  # the passes after these only keep the replicas in step
    counts: Callable[[], Batch]  # of the whole batch; the first call waits for the other replicas
    loss_scale: float
    shares: defaultdict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def scale(self, index: int) -> float:
        return self.loss_scale if index < self.counted else 0.0

    def record(self, index: int, shares: Sums) -> None:
        if index < self.counted:
            for name, share in shares.items():
                self.shares[name].append(share.detach())


class ForwardBackward:
    """Each sum is divided by its count over the whole batch, so passes and replicas add up to one."""

    def __init__(
        self,
        recipe: Recipe[Any],
        weights: Weights,
        placement: Placement,
        precision: Precision,
        exchange: Exchange,
    ) -> None:
        self._recipe, self._weights, self._placement, self._precision = recipe, weights, placement, precision
        self._model, self._exchange, self._layout = weights.model, exchange, placement.layout
        self._modes = Modes(placement.skeleton)  # of the model that `Recipe.batch` gets
        self._pipeline = Pipeline(self._layout, weights.device) if self._layout.is_pipelined else None
        train = recipe.config.train
        # A graph holds a backward pass without its hooks, which is where replicas start their exchange.
        replays = weights.device == "cuda" and recipe.fixed_shapes and self._layout.world.size == 1
        replays = replays and not train.activation_checkpointing and train.precision != "fp16"
        self._replayer = Replayer(weights.trained.values()) if replays else None
        self.loader = Loader(recipe, precision)
        self.phase: Phase = "compile"  # the watchdog is patient with a first step

    def run(
        self, objective: Objective, draw: Draw, size: int, loss_scale: float, *, is_trial: bool = False
    ) -> tuple[Sums, float]:
        """Adds to the gradients. Returns this rank's part of each sum's mean, and the whole batch's count."""
        draws = self.passes(draw, size)
        counted = len(draws)
        if self._layout.is_sharded and not draws:
            draws = [next(draw.parts(1))]
        with self._precision.products():
            batches, counts, most = self._batches(draws, counted)
            if self._layout.is_sharded:  # a replica with fewer passes must still join each all-gather
                draws = draws + draws[-1:] * (most - len(draws))
                batches += batches[-1:] * (most - len(batches))
            work = _Work(objective, draws, batches, counted, counts, loss_scale)
            if self._pipeline is not None:
                forward = functools.partial(self._through_stage, work)
                self._pipeline.run(len(draws), forward, functools.partial(self._before_backward, work))
            else:
                for index in range(len(draws)):
                    self._through_model(work, index, None if is_trial else self._replayer)
                    xla.run_recorded()
        self._weights.take_sharded_gradients()
        return {name: torch.stack(shares).sum() for name, shares in work.shares.items()}, counts().count

    def passes(self, draw: Draw, size: int) -> list[Draw]:
        """This replica's share of a batch."""
        replicas = self._layout.replicas
        share = draw.share(replicas.index, replicas.size)
        return self._layout.passes(share, size, self._recipe.micro_batches)

    def _through_model(self, work: _Work, index: int, replayer: Replayer | None) -> None:
        def forward_and_backward(inputs: Mapping[str, Any]) -> Sums:
            """It neither seeds nor reads from the device, so that it can be captured."""
            with self._precision.autocasting():
                output = self._model(**inputs)
            shares = _shares(output, work.objective, work.counts())
            loss = weighted_loss(shares, work.objective, work.scale(index))
            self._before_backward(work, index, loss)
            loss.backward()
            return {name: share.detach() for name, share in shares.items()}

        inputs = self._begin(work, index)
        if replayer is None:
            work.record(index, forward_and_backward(inputs))
        else:
            work.record(index, replayer.run(forward_and_backward, inputs, work.objective, work.counts()))

    def _through_stage(self, work: _Work, index: int, x: Tensor | None) -> Tensor:
        inputs = self._begin(work, index)
        with self._precision.autocasting():
            output = self._model(x, inputs)
        if self._model.head is None:
            return output
        work.record(index, shares := _shares(output, work.objective, work.counts()))
        return weighted_loss(shares, work.objective, work.scale(index))

    def _begin(self, work: _Work, index: int) -> dict[str, Any]:
        pulse(self.phase)
        stage = self._layout.stages.index  # with one seed, all stages would drop the same units
        seed_for(work.draws[index], f"forward {stage}" if stage else "forward")
        return work.batches[index].on(self._weights.device)

    def _before_backward(self, work: _Work, index: int, output: Tensor) -> None:
        self._exchange.before_backward(output, is_last=index == len(work.draws) - 1)

    def _batches(self, draws: list[Draw], counted: int) -> tuple[list[Batch], Callable[[], Batch], int]:
        """A batch for each draw, the counts of all replicas' first `counted`, and the passes to make."""

        def make(model: nn.Module) -> list[Batch]:
            batches = []
            for draw in draws:
                pulse(self.phase)
                batches.append(self.loader.batch(draw, model))
                self._modes.restore()  # it may have generated in eval mode
            return batches

        def report(batches: list[Batch] | None) -> Callable[[], list[Any]]:
            own = None if batches is None else joint_counts(batches[:counted])
            return self._layout.world.start_gather(own and (own.count, own.counts, counted))

        def joined(reports: list[Any]) -> Batch:
            first_stage = reports[: self._layout.replicas.size]
            return joint_counts([Batch({}, count, counts) for count, counts, _ in first_stage])

        if not self._layout.is_divided:  # the counts are not needed until a forward pass has ended
            wait = report(own := make(self._model))
            return own, functools.cache(lambda: joined(wait())), counted
        try:
            batches = make(absent_model())
        except ModelWanted:
            batches = None
        if None in (reports := report(batches)()) or batches is None:
            with self._placement.gathered(self._weights, self._precision.half) as model:
                reports = report(batches := make(model))()
        counts = joined(reports)
        return batches, lambda: counts, max(passes for *_, passes in reports)


def _shares(output: Any, objective: Objective, counts: Batch) -> Sums:
    """What a pass adds to the mean of each of the model's sums."""
    sums = named_sums(output)
    if missing := [name for name in objective.weights if name not in sums]:
        raise UserError(f"the model returned {', '.join(sums) or 'nothing'}, but not '{missing[0]}'.")
    for name, total in sums.items():
        if not isinstance(total, Tensor) or total.ndim:
            raise UserError(f"the model's '{name}' must be a tensor with one number: the sum over the batch.")
    return {name: total.float() / (counts.count_of(name) or 1) for name, total in sums.items()}


def weighted_loss(means: Sums, objective: Objective, scale: float = 1.0) -> Tensor:
    return torch.stack([means[name] * (weight * scale) for name, weight in objective.weights.items()]).sum()

"""A recipe's model in its precision and layout, with its optimizer: one step, and one evaluation."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.order import derive_seed
from runyard.store.pulse import Phase, pulse
from runyard.train.batches import Batch, Draw, Objective, joint_counts, named_sums
from runyard.train.compiling import compile_blocks, compiling_pays
from runyard.train.cuda_graphs import Replayer
from runyard.train.gradients import Gradients
from runyard.train.hardware import Hardware, seed_generators
from runyard.train.layout import Layout
from runyard.train.loss_scale import LossScale
from runyard.train.pipeline import Pipeline, Stage
from runyard.train.placement import Placement
from runyard.train.recipe import Recipe, Row
from runyard.train.recomputing import recompute_blocks
from runyard.train.updates import Updater
from runyard.train.weights import HALVES, SkipInitialization, Weights, load_weights

Sums = Mapping[str, Tensor]


def initial_model(recipe: Recipe[Any]) -> nn.Module:
    """On the CPU, so that a seed gives the same weights on any device; loaded if the recipe has a source."""
    seed_generators(derive_seed(recipe.config.train.seed, "model"))
    if recipe.source is None:
        return recipe.build_model()
    with SkipInitialization():
        model = recipe.build_model()
    load_weights(model, recipe.weights(recipe.source), recipe.source.name)
    return model


class Learner:
    """With several ranks, each has one, and all make the same calls."""

    def __init__(
        self, recipe: Recipe[Any], hardware: Hardware, layout: Layout | None = None, may_compile: bool = True
    ) -> None:
        """Without `may_compile`, `train.compile=auto` does not."""
        train = recipe.config.train
        self.recipe, self.hardware = recipe, hardware
        self.layout = layout = layout or Layout()
        self._half = HALVES.get(hardware.precision) if recipe.bf16_weights else None
        self._autocast = None if recipe.bf16_weights else HALVES.get(hardware.precision)
        self.model = initial_model(recipe)  # of a pipeline, only this stage remains
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise UserError(f"the model of {type(recipe).__name__} has no parameters to train.")
        self.placement = Placement(self.model, layout, hardware.device)
        self.is_compiled = train.compile is True or (
            train.compile == "auto"
            and may_compile
            and compiling_pays(self.model, hardware.device, fixed_shapes=recipe.fixed_shapes)
        )
        self.weights = self._arrange_model()
        self.gradients = Gradients(self.weights, self.placement, recipe.clip_group)
        self.updater = Updater(recipe, self.weights, self.placement, hardware.precision)
        self.optimizer = self.updater.optimizer
        self._pipeline = Pipeline(layout, hardware.device) if layout.is_pipelined else None
        self.loss_scale = LossScale() if hardware.precision == "fp16" else None
        if self.loss_scale:
            self.loss_scale.configure(train.loss_scale)
        replays = hardware.device == "cuda" and recipe.fixed_shapes and layout.world.size == 1
        replays = replays and not (train.activation_checkpointing or self.loss_scale)
        self._replayer = Replayer(self.weights.trained.values()) if replays else None
        self._phase: Phase = "compile"  # the watchdog is patient with a first step
        wanted = train.micro_batch_size
        self.micro_batch_size: int = (
            1 if wanted == "auto" else wanted or layout.config.default_micro_batch(train.batch_size)
        )

    def _arrange_model(self) -> Weights:
        train, layout, device = self.recipe.config.train, self.layout, self.hardware.device
        if train.weight_rounding:
            for weight in self.model.parameters():
                weight.data = weight.data.to(HALVES[self.hardware.precision])
        cast_on_use: set[Tensor] = set()
        if train.activation_checkpointing:
            # The compiler cannot follow weights that are swapped in for a call. FSDP has its own copies.
            casts = not (self.is_compiled or layout.is_sharded or train.weight_rounding)
            cast_on_use = recompute_blocks(self.model, half=self._half if casts else None)
        if self.is_compiled:
            compile_blocks(self.model, fixed_shapes=self.recipe.fixed_shapes)
        if layout.is_pipelined:
            self.model = Stage(self.model, layout.config.stages or [], layout.stages.index)
        self._shards = None
        if layout.is_sharded and any(weight.ndim for weight in self.model.parameters()):
            from runyard.train.sharding import Shards  # takes a second

            self._shards = Shards(self.model, layout.replicas, device, self._half)
        return Weights(
            self.model,
            device,
            first_names=self.placement.first_names,
            half=self._half,
            rounding=train.weight_rounding,
            without_copy=cast_on_use,
        )

    # Training

    def step(self, step: int, rate: float) -> tuple[dict[str, Tensor], float]:
        """One update for each objective. Returns metrics, still on the device, and the batches' count.

        In fp16, an update whose gradients overflow is skipped. If all are, there is no `grad_norm`.
        """
        pulse(self._phase, step + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_multiple"]
        losses, norms, metrics, count = [], [], {}, 0.0
        for objective in self.recipe.objectives(step):
            means, counted = self._accumulate(objective, self.recipe.draw(objective.name, step))
            means = self.gradients.exchange(means)
            if (norm := self._update(objective, step)) is not None:
                norms.append(norm)
            losses.append(_loss(means, objective))
            prefix = "train" if objective.name == "train" else f"train/{objective.name}"
            metrics.update({f"{prefix}/{name}": mean for name, mean in means.items()})
            count += counted
        self._phase = "step"
        metrics["train/loss"] = torch.stack(losses).sum()
        if self.loss_scale and len(norms) < len(losses):
            metrics = {name: value for name, value in metrics.items() if value.isfinite()}
        return metrics | ({"grad_norm": torch.stack(norms).max()} if norms else {}), count

    def trial_pass(self, samples: int) -> None:
        """A forward and a backward pass on each replica for each of the first objectives, with no update."""
        for objective in self.recipe.objectives(0):
            draw = next(self.recipe.draw(objective.name, 0).parts(samples * self.layout.replicas.size))
            self._accumulate(objective, draw, samples)
            self.weights.take_sharded_gradients()

    def _update(self, objective: Objective, step: int) -> Tensor | None:
        """Returns the gradients' norm, or None if they overflowed."""
        norm = self.gradients.clip(self.recipe.config.optim.clip, self._scale())
        if self.loss_scale:
            self.loss_scale.note(overflowed=not norm.isfinite())
            if self.loss_scale.overflows:
                self.weights.take_gradients()
                return None
        self.updater.update(derive_seed(self.recipe.config.train.seed, "rounding", objective.name, step))
        return norm

    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _accumulate(self, objective: Objective, draw: Draw, size: int | None = None) -> tuple[Sums, float]:
        """This rank's part of the gradients and of the mean of each sum, and the whole batch's count.

        Each sum is divided by its count over the whole batch, so passes and replicas add up to one large one.
        """
        is_trial, size, replicas = size is not None, size or self.micro_batch_size, self.layout.replicas
        draws = list(draw.share(replicas.index, replicas.size).parts(size))
        counted = len(draws)
        if self.layout.is_sharded:  # a replica with fewer passes must still lend its shards to the others
            draws += [next(draw.parts(1))] * (math.ceil(len(draw) / (replicas.size * size)) - counted)
        batches, counts = self._batches(draws, counted)
        parts = defaultdict(list)

        def begin(index: int) -> tuple[dict[str, Any], float]:
            pulse(self._phase)
            stage = self.layout.stages.index
            _seed_for(draws[index], f"forward {stage}" if stage else "forward")
            return batches[index].on(self.hardware.device), self._scale() * (index < counted)

        def record(index: int, shares: Sums) -> None:
            for name, share in shares.items() if index < counted else ():
                parts[name].append(share.detach())

        def before_backward(index: int) -> None:
            if self._shards is not None:
                self._shards.before_backward(is_last=index == len(draws) - 1)

        def stage_forward(index: int, x: Tensor | None) -> Tensor:
            inputs, scale = begin(index)
            with self._autocasting():
                output = self.model(x, inputs)
            if self.model.head is None:
                return output
            record(index, shares := _shares(output, objective, counts))
            return _loss(shares, objective, scale)

        with self._products():
            if self._pipeline is not None:
                self._pipeline.run(len(draws), stage_forward, before_backward)
            else:
                for index in range(len(draws)):
                    inputs, scale = begin(index)
                    before_backward(index)
                    work = functools.partial(self._pass, objective=objective, counts=counts, scale=scale)
                    if self._replayer and not is_trial:
                        record(index, self._replayer.run(work, inputs, objective, counts))
                    else:
                        record(index, work(inputs))
        if self._shards is not None:
            self._shards.drop_unreached()
        return {name: torch.stack(shares).sum() for name, shares in parts.items()}, counts.count

    def _pass(self, inputs: Mapping[str, Any], objective: Objective, counts: Batch, scale: float) -> Sums:
        """Forward and backward for one micro-batch. It neither seeds nor reads from the device."""
        with self._autocasting():
            output = self.model(**inputs)
        shares = _shares(output, objective, counts)
        _loss(shares, objective, scale).backward()
        return {name: share.detach() for name, share in shares.items()}

    def _batches(self, draws: list[Draw], counted: int) -> tuple[list[Batch], Batch]:
        """A batch for each draw, and the counts of the first `counted` on all replicas together."""

        def make(model: nn.Module) -> list[Batch]:
            batches = []
            for draw in draws:
                _seed_for(draw, "batch")
                with self._products():
                    batches.append(self.recipe.batch(draw, model))
            return batches

        def everyones(batches: list[Batch] | None) -> list[Any]:
            own = None if batches is None else joint_counts(batches[:counted])
            return self.layout.world.gather(own and (own.count, own.counts))

        try:
            batches = make(cast(nn.Module, _Absent()) if self.layout.is_divided else self.model)
        except _ModelWanted:
            batches = None
        if None in (reports := everyones(batches)) or batches is None:
            with self._whole_model() as model:  # for a recipe that generates its own inputs
                reports = everyones(batches := make(model))
        return batches, joint_counts([Batch({}, *counts) for counts in reports[: self.layout.replicas.size]])

    # Evaluation

    def evaluate(
        self, split: str, interrupted: Callable[[], bool] = lambda: False
    ) -> dict[str, float] | None:
        """Metrics over every sample of a split, each taken once. None if any rank was interrupted."""
        world, everything = self.layout.world, range(self.recipe.size(split))
        # The seed is fixed, so that runs with different seeds sit the same test.
        draws = list(Draw(split, everything, everything, seed=0).parts(self.micro_batch_size))
        own: list[list[Row]] = []
        with self._evaluating() as model:
            for draw in draws[world.index :: world.size]:
                if interrupted():
                    break
                pulse("evaluate")
                _seed_for(draw, "evaluate")
                own.append(self.recipe.evaluate(draw, model))
        found = world.gather(own)
        if sum(map(len, found)) < len(draws):
            return None
        rows = [row for at in range(len(draws)) for row in found[at % world.size][at // world.size]]
        return world.from_first(
            lambda: {f"{split}/{name}": float(value) for name, value in self.recipe.summarize(rows).items()}
        )

    def previews(self) -> Mapping[str, str | bytes]:
        """On the leader. With the same seed each time, they differ only by what the model has learned."""
        if type(self.recipe).previews is Recipe.previews:
            return {}
        with self._evaluating() as model:
            seed_generators(derive_seed(0, "previews"))
            return self.recipe.previews(model) if self.layout.is_leader else {}

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[nn.Module]:
        pulse("evaluate")
        with self._whole_model() as model, torch.no_grad(), self._autocasting(), self._products():
            model.eval()
            try:
                yield model
            finally:
                model.train()

    # Contexts

    def _whole_model(self) -> contextlib.AbstractContextManager[nn.Module]:
        if not self.layout.is_divided:
            return contextlib.nullcontext(self.model)
        return self.placement.made_whole(self.weights.stored(), self._half)

    def _autocasting(self) -> contextlib.AbstractContextManager[Any]:
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self.hardware.device, self._autocast)

    def _products(self) -> contextlib.AbstractContextManager[Any]:
        if (self.hardware.device, self.hardware.precision) != ("cpu", "fp16"):
            return contextlib.nullcontext()
        from runyard.train.half_products import WideProducts

        return WideProducts()


class _ModelWanted(BaseException):
    """Not an Exception, which a recipe might catch."""


class _Absent:
    """Stands for a divided model in `Recipe.batch`, so that it is made whole only if that uses it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _ModelWanted

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _ModelWanted


def warn_about(recipe: Recipe[Any], split: str, results: dict[str, float], step: int) -> None:
    own = {name.removeprefix(f"{split}/"): value for name, value in results.items()}
    for warning in recipe.warnings(split, own, step):
        notice(f"warning: {warning}")


def _seed_for(draw: Draw, purpose: str) -> None:
    seed_generators(derive_seed(draw.seed, draw.stream, draw.positions[0], purpose))


def _shares(output: Any, objective: Objective, counts: Batch) -> Sums:
    """What a pass adds to the mean of each of the model's sums."""
    sums = named_sums(output)
    if missing := [name for name in objective.weights if name not in sums]:
        raise UserError(f"the model returned {', '.join(sums) or 'nothing'}, but not '{missing[0]}'.")
    for name, total in sums.items():
        if not isinstance(total, Tensor) or total.ndim:
            raise UserError(f"the model's '{name}' must be a tensor with one number: the sum over the batch.")
    return {name: total.float() / (counts.count_of(name) or 1) for name, total in sums.items()}


def _loss(means: Sums, objective: Objective, scale: float = 1.0) -> Tensor:
    return torch.stack([means[name] * (weight * scale) for name, weight in objective.weights.items()]).sum()

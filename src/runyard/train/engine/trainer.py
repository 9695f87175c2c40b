"""A recipe's model in its precision and layout, with its optimizer: one step, and one evaluation."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.pulse import pulse
from runyard.data.order import derive_seed
from runyard.train.batches import Draw, Objective
from runyard.train.device import xla
from runyard.train.device.activation_checkpointing import recompute_blocks
from runyard.train.device.compile import compile_blocks, compiling_pays
from runyard.train.device.hardware import Hardware, seed_generators
from runyard.train.device.precision import Precision
from runyard.train.engine.forward_backward import ForwardBackward, weighted_loss
from runyard.train.engine.gradients import Gradients
from runyard.train.engine.loader import seed_for
from runyard.train.engine.optimizer_step import Updater
from runyard.train.parallel.exchange import Exchange
from runyard.train.parallel.layout import Layout
from runyard.train.parallel.pipeline import Stage
from runyard.train.parallel.placement import Placement
from runyard.train.progress import LossScale
from runyard.train.recipe import Recipe, Row
from runyard.train.weights.loose_state import LooseState
from runyard.train.weights.masters import HALVES, SkipInitialization, Weights, cast, load_weights, widening
from runyard.train.weights.modes import Modes, enter_train_mode
from runyard.train.weights.pretrained import find_bases

if TYPE_CHECKING:
    from runyard.train.parallel.fsdp import Shards


def initial_model(recipe: Recipe[Any]) -> nn.Module:
    """Loaded, if the recipe has a source."""
    model = _built(recipe)
    cast(widening(model, frozen_too=True))
    _load(model, recipe)
    return model


def _built(recipe: Recipe[Any]) -> nn.Module:
    """On the CPU, so that a seed gives the same weights on any device."""
    seed_generators(derive_seed(recipe.config.train.seed, "model"))
    # Skipping shifts later random draws, and a user's model may keep some that no checkpoint holds.
    skips = recipe.source_to_load() and recipe.build_model.__module__.startswith("runyard.")
    with SkipInitialization() if skips else contextlib.nullcontext():
        return recipe.build_model()


def _load(model: nn.Module, recipe: Recipe[Any], into: Mapping[str, Tensor] | None = None) -> None:
    if source := recipe.source_to_load():
        load_weights(model, recipe.weights(source), source.name, into=into)


def _has_rows(model: nn.Module) -> bool:
    return any(weight.ndim for weight in model.parameters())


class Trainer:
    """With several ranks, each has one, and all make the same calls."""

    _Updater = Updater

    def __init__(
        self, recipe: Recipe[Any], hardware: Hardware, layout: Layout | None = None, may_compile: bool = True
    ) -> None:
        """Without `may_compile`, `train.compile=auto` does not."""
        train = recipe.config.train
        self.recipe, self.hardware = recipe, hardware
        self.layout = layout = layout or Layout()
        self._precision = Precision(hardware, runs_in_half=recipe.bf16_weights)
        recipe.use_hardware(hardware.device, hardware.precision)
        # Of a pipeline, only this stage remains.
        self.model = _built(recipe)
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise UserError(f"the model of {type(recipe).__name__} has no parameters to train.")
        enter_train_mode(self.model)
        kept_as = widening(self.model, frozen_too=self._precision.half is None)
        # Weights that are mapped from files, or not yet written, take no memory. So the model is cut first.
        is_cut_first = layout.is_pipelined or (layout.is_sharded and _has_rows(self.model))
        if is_cut_first:
            cast({buffer: kept_as.pop(buffer) for buffer in self.model.buffers() if buffer in kept_as})
        else:
            cast(kept_as)
            kept_as.clear()
            _load(self.model, recipe)
        self.bases = find_bases(self.model, recipe.bases(self.model))
        frozen = {name for name, weight in self.model.named_parameters() if not weight.requires_grad}
        self.rebuilt = frozen if recipe.rebuilds_frozen() else set()
        self.placement = Placement(self.model, layout, hardware.device, kept_as)
        self.is_compiled = train.compile is True or (
            train.compile == "auto"
            and may_compile
            and compiling_pays(self.model, hardware.device, fixed_shapes=recipe.fixed_shapes)
        )
        self.weights, shards = self._arrange_model(kept_as, is_loaded=not is_cut_first)
        self.loose_state = LooseState(self.model)
        self.exchange = Exchange(self.weights, self.placement, shards)
        self._forward_backward = ForwardBackward(
            recipe, self.weights, self.placement, self._precision, self.exchange
        )
        self.loader = self._forward_backward.loader
        self.gradients = Gradients(self.weights, self.placement, recipe.clip_group)
        self.updater = self._Updater(recipe, self.weights, self.placement, hardware.precision)
        self.optimizer = self.updater.optimizer
        self.loss_scale = LossScale() if hardware.precision == "fp16" else None
        if self.loss_scale:
            self.loss_scale.configure(train.loss_scale)
        wanted = train.micro_batch_size
        self.micro_batch_size: int = (
            1 if wanted == "auto" else wanted or layout.config.default_micro_batch(train.batch_size)
        )

    def _arrange_model(
        self, kept_as: dict[Tensor, torch.dtype], *, is_loaded: bool
    ) -> "tuple[Weights, Shards | None]":
        train, layout, device = self.recipe.config.train, self.layout, self.hardware.device
        if train.weight_rounding:
            kept_as.update(dict.fromkeys(self.model.parameters(), HALVES[self.hardware.precision]))
        if is_loaded:
            cast(kept_as)
            kept_as.clear()
        cast_on_use: set[Tensor] = set()
        if train.activation_checkpointing:
            # The compiler cannot follow weights that are swapped in for a call. FSDP has its own copies.
            casts = not (self.is_compiled or layout.is_sharded or train.weight_rounding)
            cast_on_use = recompute_blocks(self.model, half=self._precision.half if casts else None)
        if self.is_compiled:
            compile_blocks(self.model, fixed_shapes=self.recipe.fixed_shapes)
        if layout.is_pipelined:
            self.model = Stage(self.model, layout.config.stages or [], layout.stages.index)
            cast_on_use &= (own := set(self.model.parameters()))
            for weight in kept_as.keys() - own:
                del kept_as[weight]
            gc.collect()  # a recomputed or compiled block refers to itself, and most are now other stages'
        shards = None
        if layout.is_sharded and _has_rows(self.model):
            from runyard.train.parallel.fsdp import Shards

            shards = Shards(self.model, layout.replicas, device, self._precision.half, kept_as)
        if not is_loaded:
            cast(kept_as)
            kept_as.clear()
            _load(self.placement.skeleton, self.recipe, into=self.placement.held_by(self.model))
        weights = Weights(
            self.model,
            device,
            first_names=self.placement.first_names,
            half=self._precision.half,
            rounding=train.weight_rounding,
            without_copy=cast_on_use,
            without_master=self.rebuilt.union(*(base.weights for base in self.bases)),
        )
        return weights, shards

    # Training

    def step(
        self, step: int, rate: float, flags: Callable[[], Sequence[bool]] = tuple
    ) -> tuple[dict[str, Tensor], float]:
        """One update for each objective. Returns metrics, still on the device, and the batches' count.

        In fp16, an update whose gradients overflow is skipped. If all are, there is no `grad_norm`.
        `flags` is read after the backward pass. With other ranks, `exchange.flags` then has those of any.
        """
        # `Loop` calls this with the scheduled rate, and logs, evaluates and saves between calls.
        # For each objective (most recipes have one):
        #   1. The recipe draws the samples. They follow from the seed and the step, so a resume is exact.
        #   2. `ForwardBackward` runs this replica's share in micro-batches. Each loss is divided by the
        #      whole batch's count, so the gradients add up to those of the mean, however the batch is cut.
        #   3. `Exchange` sums them over the ranks, starting during the last backward pass. `Gradients`
        #      undoes the loss scale and clips them.
        #   4. `Updater` steps the optimizer, and refreshes the 16-bit weights that the next pass runs on.
        pulse(self._forward_backward.phase, step + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_multiple"]
        losses, norms, metrics, count = [], [], {}, 0.0
        for objective in self.recipe.objectives(step):
            draw = self.recipe.draw(objective.name, step)
            self.exchange.begin(objective.name)
            shares, counted = self._forward_backward.run(
                objective, draw, self.micro_batch_size, self._scale()
            )
            wait_for_means = self.exchange.finish(shares, flags)
            if (norm := self._update(objective, step)) is not None:
                norms.append(norm)
            means = wait_for_means()
            losses.append(weighted_loss(means, objective))
            prefix = "train" if objective.name == "train" else f"train/{objective.name}"
            metrics.update({f"{prefix}/{name}": mean for name, mean in means.items()})
            count += counted
        self._forward_backward.phase = "step"
        metrics["train/loss"] = torch.stack(losses).sum()
        if self.loss_scale and len(norms) < len(losses):
            metrics = {name: value for name, value in metrics.items() if value.isfinite()}
        if norms:
            metrics["grad_norm"] = torch.stack(norms).max()
        xla.run_recorded()
        return metrics, count

    def draws_of(self, step: int) -> list[Draw]:
        """Those for which this rank will want batches in a step."""
        draws = (self.recipe.draw(objective.name, step) for objective in self.recipe.objectives(step))
        return [part for draw in draws for part in self._forward_backward.passes(draw, self.micro_batch_size)]

    def trial_pass(self, samples: int) -> None:
        """A forward and a backward pass on each replica for each of the first objectives, with no update."""
        for objective in self.recipe.objectives(0):
            draw = next(self.recipe.draw(objective.name, 0).parts(samples * self.layout.replicas.size))
            self._forward_backward.run(objective, draw, samples, self._scale(), is_trial=True)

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

    # Evaluation

    def evaluate(
        self, split: str, interrupted: Callable[[], bool] = lambda: False
    ) -> dict[str, float] | None:
        """Metrics over every sample of a split, each taken once. None if any rank was interrupted."""
        world, everything = self.layout.world, range(self.recipe.size(split))
        # The seed is fixed, so that runs with different seeds sit the same test.
        draws = self.layout.passes(Draw(split, everything, everything, seed=0), self.micro_batch_size)
        if (rows := self._rows(draws, self.recipe.evaluate, interrupted)) is None:
            return None
        return world.from_first(
            lambda: {f"{split}/{name}": float(value) for name, value in self.recipe.summarize(rows).items()}
        )

    def infer(self, draws: Sequence[Draw], function: Callable[[Draw, nn.Module], list[Row]]) -> list[Row]:
        return self._rows(draws, function, lambda: False) or []

    def _rows(
        self,
        draws: Sequence[Draw],
        function: Callable[[Draw, nn.Module], list[Row]],
        interrupted: Callable[[], bool],
    ) -> list[Row] | None:
        """In the order of the draws, which the ranks take in turn. None if any rank was interrupted."""
        world = self.layout.world
        own: list[list[Row]] = []
        with self._evaluating() as model:
            for draw in draws[world.index :: world.size]:
                if interrupted():
                    break
                pulse("evaluate")
                seed_for(draw, "evaluate")
                own.append(function(draw, model))
        found = world.gather(own)
        if sum(map(len, found)) < len(draws):
            return None
        return [row for at in range(len(draws)) for row in found[at % world.size][at // world.size]]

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
        with (
            self.placement.streamed(self.weights, self._precision.half) as model,
            torch.no_grad(),
            self._precision.autocasting(),
            self._precision.products(),
        ):
            modes = Modes(model)
            model.eval()
            try:
                yield model
            finally:
                modes.restore()


def warn_about(recipe: Recipe[Any], split: str, results: dict[str, float], step: int) -> None:
    own = {name.removeprefix(f"{split}/"): value for name, value in results.items()}
    for warning in recipe.warnings(split, own, step):
        notice(f"warning: {warning}")

"""A recipe's model with its precision and optimizer: one step, and one evaluation."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.order import derive_seed
from runyard.train.batches import Draw, Objective
from runyard.train.hardware import Hardware, seed_generators
from runyard.train.optimizers import build_optimizer, parameter_groups
from runyard.train.recipe import Recipe
from runyard.train.recomputing import recompute_blocks
from runyard.train.weights import SkipInitialization, Weights, load_weights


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
    def __init__(self, recipe: Recipe[Any], hardware: Hardware) -> None:
        config = recipe.config
        self.recipe = recipe
        self.model = initial_model(recipe)
        cast_on_use: set[Tensor] = set()
        if config.train.activation_checkpointing:
            # The compiler cannot follow weights that are swapped in for a call.
            casts = hardware.precision == "bf16" and recipe.bf16_weights and not config.train.compile
            cast_on_use = recompute_blocks(self.model.to(hardware.device), cast_to_bf16=casts)
        self.weights = Weights(
            self.model,
            hardware.device,
            hardware.precision,
            bf16_weights=recipe.bf16_weights,
            without_copy=cast_on_use,
        )
        if not self.weights.trained:
            raise UserError(f"the model of {type(recipe).__name__} has no parameters to train.")
        groups = parameter_groups(
            self.model,
            self.weights.trained,
            recipe.lr_multiple,
            config.optim.weight_decay,
            part=recipe.clip_group,
            decay_vectors=config.optim.decay_vectors,
        )
        self.optimizer = recipe.optimizer(groups, hardware.precision) or build_optimizer(
            config.optim, groups, hardware.precision
        )
        wanted = config.train.micro_batch_size
        self.micro_batch_size: int = 1 if wanted == "auto" else wanted or config.train.batch_size
        if config.train.compile:
            # Blocks share their compiled code, so this takes seconds where a whole model takes minutes.
            for module in getattr(self.model, "blocks", [self.model]):
                module.compile()

    def step(self, step: int, rate: float) -> tuple[dict[str, Tensor], float]:
        """One update for each objective. Returns metrics, still on the device, and the batches' count."""
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_multiple"]
        losses, norms, metrics, count = [], [], {}, 0.0
        for objective in self.recipe.objectives(step):
            draw = self.recipe.draw(objective.name, step)
            means, counted = self._accumulate(objective, list(draw.parts(self.micro_batch_size)))
            norms.append(self.weights.clip_gradients(self.recipe.config.optim.clip, self.recipe.clip_group))
            self.optimizer.step()
            self.weights.finish_update()
            losses.append(
                torch.stack([means[name] * weight for name, weight in objective.weights.items()]).sum()
            )
            prefix = "train" if objective.name == "train" else f"train/{objective.name}"
            metrics.update({f"{prefix}/{name}": mean for name, mean in means.items()})
            count += counted
        totals = {"train/loss": torch.stack(losses).sum(), "grad_norm": torch.stack(norms).max()}
        return {**metrics, **totals}, count

    def trial_pass(self, samples: int) -> None:
        """Forward and backward for each of the first step's objectives, without an update."""
        for objective in self.recipe.objectives(0):
            self._accumulate(objective, [next(self.recipe.draw(objective.name, 0).parts(samples))])

    def _accumulate(self, objective: Objective, draws: list[Draw]) -> tuple[dict[str, Tensor], float]:
        """Each sum is divided by its count over the whole batch, so micro-batches add up to one large one."""
        batches = []
        for draw in draws:
            _seed_for(draw, "batch")
            batches.append(self.recipe.batch(draw, self.model))
        counts: dict[str, float] = {}
        parts = defaultdict(list)
        for draw, batch in zip(draws, batches, strict=True):
            _seed_for(draw, "forward")
            with self.weights.computing():
                sums = batch.run(self.model)
            _check_sums(sums, objective)
            counts = counts or {name: sum(each.count_of(name) for each in batches) or 1 for name in sums}
            shares = {name: total.float() / counts[name] for name, total in sums.items()}
            torch.stack(
                [shares[name] * weight for name, weight in objective.weights.items()]
            ).sum().backward()
            for name, share in shares.items():
                parts[name].append(share.detach())
        means = {name: torch.stack(shares).sum() for name, shares in parts.items()}
        return means, sum(batch.count for batch in batches)

    @torch.no_grad()
    def evaluate(
        self, split: str, interrupted: Callable[[], bool] = lambda: False
    ) -> dict[str, float] | None:
        """Metrics over every sample of a split, each taken once. None if it was interrupted."""
        everything = range(self.recipe.size(split))
        rows = []
        self.model.eval()
        try:
            # The seed is fixed, so that runs with different seeds sit the same test.
            for draw in Draw(split, everything, everything, seed=0).parts(self.micro_batch_size):
                if interrupted():
                    return None
                _seed_for(draw, "evaluate")
                with self.weights.computing():
                    rows += self.recipe.evaluate(draw, self.model)
        finally:
            self.model.train()
        return {f"{split}/{name}": float(value) for name, value in self.recipe.summarize(rows).items()}

    @torch.no_grad()
    def previews(self) -> Mapping[str, str | bytes]:
        """With the same seed each time, so that they differ only by what the model has learned."""
        seed_generators(derive_seed(0, "previews"))
        self.model.eval()
        try:
            with self.weights.computing():
                return self.recipe.previews(self.model)
        finally:
            self.model.train()


def warn_about(recipe: Recipe[Any], split: str, results: dict[str, float], step: int) -> None:
    own = {name.removeprefix(f"{split}/"): value for name, value in results.items()}
    for warning in recipe.warnings(split, own, step):
        notice(f"warning: {warning}")


def _seed_for(draw: Draw, purpose: str) -> None:
    seed_generators(derive_seed(draw.seed, draw.stream, draw.positions[0], purpose))


def _check_sums(sums: dict[str, Tensor], objective: Objective) -> None:
    if missing := [name for name in objective.weights if name not in sums]:
        raise UserError(f"the model returned {', '.join(sums) or 'nothing'}, but not '{missing[0]}'.")
    for name, total in sums.items():
        if not isinstance(total, Tensor) or total.ndim:
            raise UserError(f"the model's '{name}' must be a tensor with one number: the sum over the batch.")

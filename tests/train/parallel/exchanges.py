"""A recipe that makes overlapping hard, and a record of the collectives that a rank calls."""

from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from train.small_recipes import Points

from runyard.recipes import recipe_class
from runyard.store.run import Attempt
from runyard.train.batches import Batch, Objective
from runyard.train.engine.attempt import TrainingAttempt
from runyard.train.recipe import Recipe
from runyard.train.weights import masters

WIDTH = 364  # so that each square layer fills a bucket


class Tangled(nn.Module):
    """Its layers run in another order than they were made in, and some only for some samples or updates."""

    def __init__(self):
        super().__init__()
        self.last, self.rare, self.twice, self.other = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.first, self.table = nn.Linear(2, WIDTH), nn.Embedding(2, WIDTH, sparse=True)
        self.transposed = nn.Parameter(torch.randn(WIDTH, 3).T / 10)

    def forward(self, x, labels, is_other):
        hidden = self.first(x) + self.table(labels.long()) + self.transposed.sum(0)
        for _ in range(2 * (self.training and not is_other)):  # each nests a backward pass in the step's
            hidden = checkpoint(self.twice, hidden.tanh(), use_reentrant=True)
        hidden = self.other(hidden) if is_other else hidden
        sums = {"loss": (self.last(hidden).mean(-1) - labels).square().sum()}
        if (rare := hidden[x[:, 0] < -0.4]).numel():
            sums["rare"] = self.rare(rare).square().mean(-1).sum()
            sums["loss"] = sums["loss"] + sums["rare"]
        return sums


class Tangles(Points):
    previews = Recipe.previews

    def build_model(self):
        return Tangled()

    def objectives(self, step):
        return [Objective("one"), Objective("other")]

    def draw(self, objective, step):
        return next(super().draw(objective, step).parts(2 + 3 * (step % 2)))

    def batch(self, draw, model):
        x = np.stack([self.samples["train" if draw.training else "valid"][at] for at in draw.ids])
        labels = (x[:, 0] > x[:, 1]).astype(np.float32)
        return Batch({"x": x, "labels": labels, "is_other": draw.stream == "other"}, count=len(x))


class Chain(nn.Module):
    """Made from its last layer to its first. One layer in each bucket is never used."""

    def __init__(self):
        super().__init__()
        pairs = ([nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(2, 2)] for _ in range(4))
        self.layers = nn.ModuleList(map(nn.ModuleList, pairs))
        self.first = nn.Linear(2, WIDTH, bias=False)

    def forward(self, x, labels):
        x = self.first(x)
        for layer, _ in reversed(self.layers):
            x = layer(x)
        return (x.mean(-1) - labels).square().sum()


class Chains(Points):
    previews = Recipe.previews

    def build_model(self):
        return Chain()


def collectives(folder, recipe):
    """What this rank calls from the start of the second step to that of the third."""
    training = TrainingAttempt(Attempt.at(folder), recipe_class(recipe))
    steps = [[]]

    def recorded(name):
        real = getattr(dist, name)

        def call(*arguments, **options):
            steps[-1].append(f"start {name}" if options.get("async_op") else name)
            return real(*arguments, **options)

        return call

    def objectives(step, real=training.recipe.objectives):
        steps.append([])
        return real(step)

    training.recipe.objectives = objectives
    if first := getattr(training.trainer.model, "first", None):
        first.weight.register_hook(lambda _: steps[-1].append("last gradient"))
    names = ("all_reduce", "all_gather", "broadcast", "barrier", "gather", "scatter")
    with mock.patch.multiple(dist, **{name: recorded(name) for name in names}):
        training.run(lambda: False)
    return steps[2]


def loaded_blocks(folder):
    """How many blocks' worth of weights this rank writes as it starts from a checkpoint."""
    with mock.patch.object(masters, "_copy", wraps=masters._copy) as copy:
        model = TrainingAttempt(Attempt.at(folder), recipe_class("gpt2")).trainer.placement.skeleton
    block = [weight.shape for weight in model.blocks[0].parameters() if weight.ndim == 2]
    return sum(call.args[0].shape in block for call in copy.call_args_list) / len(block)

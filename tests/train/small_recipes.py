"""Recipes of the kind that users write, each awkward for several ranks in its own way."""

import numpy as np
import torch
from torch import nn

from runyard.train.batches import Batch
from runyard.train.recipe import Recipe


class Classifier(nn.Module):
    """It has a weight without rows, one with fewer rows than there are ranks, and one that is never used."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(2, 5), nn.Linear(5, 1), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.ones(()))

    def scores(self, x):
        return self.gain * self.last(self.first(x).tanh())[:, 0]

    def forward(self, x, labels):
        scores = self.scores(x)
        loss = nn.functional.binary_cross_entropy_with_logits(scores, labels, reduction="sum")
        return {"loss": loss, "accuracy": ((scores > 0) == labels).sum()}


class Points(Recipe):
    def prepare(self, splits=()):
        points = np.random.default_rng(0).standard_normal((19, 2), np.float32)
        self.samples = {"train": points[:8], "valid": points[8:]}
        return {}

    def build_model(self):
        return Classifier()

    def batch(self, draw, model):
        x = np.stack(self.drawn(draw))
        return Batch({"x": x, "labels": (x[:, 0] > x[:, 1]).astype(np.float32)}, count=len(x))

    def summarize(self, rows):
        return {**super().summarize(rows), "count": sum(row["loss"][1] for row in rows)}

    def previews(self, model):
        return {"origin": f"{float(model.scores(torch.zeros(1, 2))):.3f} {torch.rand(())}"}


class OnePoint(Points):
    """Its batch is smaller than the number of ranks."""

    def draw(self, objective, step):
        return next(super().draw(objective, step).parts(1))


class SelfTaught(Points):
    """Some of its samples are labelled by the model, so only some ranks ask for that."""

    def batch(self, draw, model):
        batch = super().batch(draw, model)
        if draw.training and 0 in draw.ids:
            with torch.no_grad():
                label = model.scores(torch.tensor(self.samples["train"][:1])).sigmoid()
            batch.inputs["labels"][np.array(draw.ids) == 0] = float(label)
        return batch

    def optimizer(self, groups, precision):
        return torch.optim.Adafactor(groups)


class Branching(Classifier):
    def forward(self, x, labels):
        sums = super().forward(x, labels)
        if (rare := x[x[:, 0] < -0.4]).numel():
            sums["loss"] = sums["loss"] + self.unused(rare).square().sum()
        return sums


class RareBranch(Points):
    """One sample of the eight reaches a weight that the others do not."""

    def build_model(self):
        return Branching()


class RareBranchInHalf(RareBranch):
    bf16_weights, previews = True, Recipe.previews

    def batch(self, draw, model):
        batch = super().batch(draw, model)
        return Batch({name: torch.tensor(x).bfloat16() for name, x in batch.inputs.items()}, batch.count)


class Adapted(nn.Module):
    """A frozen 16-bit layer in eval mode, and a float32 adapter beside it."""

    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(2, 5), nn.Dropout(0.5)).bfloat16().requires_grad_(False).eval()
        self.adapter = nn.Linear(2, 5)

    def forward(self, x, labels):
        scores = (self.base(x.bfloat16()).float() + self.adapter(x)).sum(-1)
        return nn.functional.binary_cross_entropy_with_logits(scores, labels, reduction="sum")


class Adapters(Points):
    previews = Recipe.previews

    def build_model(self):
        return Adapted()


class Narrow(Points):
    def build_model(self):
        return Classifier().bfloat16()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))

    def forward(self, x, labels):
        return self.blocks[torch.distributed.get_rank()](x).square().sum()


class EachRankItsBlock(Points):
    def build_model(self):
        return Routed()


class Moving(Classifier):
    """Before each pass its shards get new storage, as some releases of FSDP give a short one."""

    def __call__(self, **inputs):
        if hasattr(self, "unshard"):
            self._apply(torch.clone)
        return super().__call__(**inputs)


class MovedShards(Points):
    def build_model(self):
        return Moving()


class Normed(Points):
    def build_model(self):
        model = Classifier()
        model.first = nn.Sequential(model.first, nn.BatchNorm1d(5), nn.Dropout(0.2))
        return model

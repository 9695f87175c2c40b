"""XLA's CPU runtime with four devices stands in for a TPU. `.ci/xla` makes the environment that it needs."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from train.small_recipes import Points

from runyard.recipes import recipe_class
from runyard.store.run import Attempt
from runyard.train.batches import Batch
from runyard.train.engine.attempt import TrainingAttempt

_IS_SET_UP = (os.environ.get("PJRT_DEVICE"), os.environ.get("CPU_NUM_DEVICES")) == ("CPU", "4")
MARKS = [pytest.mark.slow, pytest.mark.skipif(not _IS_SET_UP, reason="run by .ci/xla")]


def shards(tensor):
    """What each device holds."""
    import torch_xla

    torch_xla.sync(wait=True)
    torch_xla.core.xla_model.wait_device_ops()
    return [shard for shard, _device in torch_xla._XLAC._get_local_shards([tensor.detach()])[0]]


def train_as_host(folder, stop_at):
    """Only the last host is told to stop. Returns where this one stopped, and how many programs it ran."""
    from torch_xla.debug import metrics

    metrics.clear_all()
    training = TrainingAttempt(Attempt.at(folder), recipe_class("gpt2"))
    is_told = stop_at is not None and dist.get_rank() == dist.get_world_size() - 1
    training.run(lambda: is_told and training.progress.step >= stop_at)
    return {"step": training.progress.step, "programs": metrics.metric_data("ExecuteReplicatedTime")[0]}


class _TiedAndNormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(2, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(2, 8)
        self.last.weight = self.first.weight
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x, offsets):
        hidden = self.norm(self.first(x)).tanh() * self.gain + offsets.sum()
        return (hidden - self.last(x)).square().sum()


class Awkward(Points):
    """Two modules hold one weight, samples mix, and one input has a changing length that is not theirs."""

    previews = Points.__base__.previews

    def build_model(self):
        return _TiedAndNormed()

    def batch(self, draw, model):
        offsets = torch.full((1 + (draw.step or 0) % 2 * 3,), 0.1)
        return Batch({"x": super().batch(draw, model).inputs["x"], "offsets": offsets}, count=len(draw))

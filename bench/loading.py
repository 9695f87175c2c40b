"""python -m bench.loading [PAIRS]: the wait for batches that take half a step to build, on one thread."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bench.pairs import Measured, alternate, run_runyard, show
from runyard import Batch, Draw, Recipe

_STEPS, _WARM_UP = 60, 10
_PICTURE = (3, 224, 224)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 128, 16, stride=16), nn.GELU(), nn.Conv2d(128, 128, 3), nn.Flatten()
        )
        self.entered = self.was_busy = 0.0

    def forward(self, pixels: Tensor) -> Tensor:
        self.entered, self.was_busy = time.perf_counter(), time.thread_time()
        return (self.layers(pixels) - pixels.flatten(1)[:, : 128 * 12 * 12]).square().mean(1).sum()


class Pictures(Recipe):
    """A batch is 19 MB of pictures. Building it keeps a core busy for half as long as the model takes."""

    pure_batches = True
    building = 0.0  # seconds, which the second step decides
    ended = None

    def prepare(self, splits: object = ()) -> dict[str, str]:
        self.samples = {"train": np.random.default_rng(0).random((64, *_PICTURE), np.float32)}
        return {}

    def build_model(self) -> nn.Module:
        self.model = Model()
        return self.model

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        end = time.thread_time() + self.building
        pixels = torch.from_numpy(np.stack(self.drawn(draw)))
        while time.thread_time() < end:
            sum(range(1000))
        return Batch({"pixels": pixels}, len(draw))

    def logged(self, step: int) -> dict[str, float]:
        """All from the end of one step to the next forward pass counts as waiting."""
        now = time.perf_counter()
        began, self.ended = self.ended or now, now
        if step == 2:
            self.building = (time.thread_time() - self.model.was_busy) / 2
        return {"waited": self.model.entered - began, "seconds": now - began}


def report(pairs: int) -> None:
    print("Batches that take half a step to build", flush=True)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    job = ["--recipe", "bench.loading:Pictures", "resources.cpus=1", "train.precision=fp32"]
    job += [f"train.steps={_STEPS}", "train.log_every=1"]
    results = alternate(lambda: run_runyard(*job), lambda: run_runyard(*job, "train.data_workers=0"), pairs)
    for side, name in enumerate(("by default", "without workers")):
        runs = [pair[side] for pair in results]
        show(
            f"{name}, % of the time waiting",
            (100 * _mean(r, "waited") / _mean(r, "seconds") for r in runs),
            1,
        )
        show(f"{name}, seconds a step", (_mean(run, "seconds") for run in runs), 3)
    show("speed, ratio", (_mean(alone, "seconds") / _mean(helped, "seconds") for helped, alone in results))


def _mean(run: Measured, name: str) -> float:
    return float(np.mean([row[name] for row in run.rows[_WARM_UP:]]))


if __name__ == "__main__":
    report(int(sys.argv[1]) if sys.argv[1:] else 3)

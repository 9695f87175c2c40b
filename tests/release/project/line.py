"""An own recipe that fits a line, written against the first release's manual."""

import time
from dataclasses import dataclass

import torch
from gate import is_held
from torch import nn

from runyard import Batch, ModelConfig, Recipe, RecipeConfig
from runyard.train.sampling import SampleOptions


class Sizes(ModelConfig):
    width: int = 4


class Config(RecipeConfig):
    model: Sizes = Sizes()


@dataclass(frozen=True, kw_only=True)
class Options(SampleOptions):
    x: float = 0.0


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, width), nn.Linear(width, 1))

    def forward(self, x, y):
        return (self.layers(x) - y).square().sum()


class Line(Recipe[Config]):
    Config = Config
    Options = Options

    def read(self, files):
        self.assets.setdefault("unit", "metres")
        lines = [line for file in files for line in file.read_text().splitlines()]
        return [[float(word) for word in line.split()] for line in lines]

    def build_model(self):
        return Network(self.config.model.width)

    def batch(self, draw, model):
        if draw.training and draw.step >= 20 and is_held():
            time.sleep(1)
        points = torch.tensor(list(self.drawn(draw)))
        return Batch({"x": points[:, :1], "y": points[:, 1:]}, count=len(points))

    def sample(self, model, options):
        return [f"{model.layers(torch.tensor([options.x])).item():.4f} {self.assets['unit']}"]

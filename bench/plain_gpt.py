"""The peers' model and optimizer: a GPT in plain PyTorch, made as nanoGPT makes it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def linear(inputs: int, outputs: int, bias: bool, deviation: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=deviation)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Layer(nn.Module):
    def __init__(self, layers: int, heads: int, width: int, bias: bool) -> None:
        super().__init__()
        self.heads, small = heads, 0.02 / math.sqrt(2 * layers)
        self.project = nn.Sequential(nn.LayerNorm(width, bias=bias), linear(width, 3 * width, bias))
        self.merge = linear(width, width, bias, small)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, bias=bias),
            linear(width, 4 * width, bias),
            nn.GELU(),
            linear(4 * width, width, bias, small),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, -1)
        )
        x = x + self.merge(F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(
        self, vocab_size: int, layers: int, heads: int, width: int, context: int, bias: bool
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocab_size, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        stack = (Layer(layers, heads, width, bias) for _ in range(layers))
        self.body = nn.Sequential(*stack, nn.LayerNorm(width, bias=bias))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.body(F.embedding(windows[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(F.linear(hidden, self.tokens).flatten(0, 1), windows[:, 1:].flatten())


def adamw(model: Model, **options: object) -> torch.optim.AdamW:
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), **options)

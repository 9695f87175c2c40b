"""The pre-norm transformer block."""

import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn.architecture import Activation, Architecture
from runyard.nn.attention import KeyValues, SelfAttention
from runyard.nn.norms import make_norm


class FeedForward(nn.Module):
    def __init__(self, width: int, activation: Activation, bias: bool = True) -> None:
        super().__init__()
        self.activation = activation
        self.up = nn.Linear(width, 4 * width, bias)
        self.down = nn.Linear(4 * width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.down(F.gelu(x, approximate="tanh") if self.activation == "gelu" else F.relu(x).square())


class Block(nn.Module):
    def __init__(self, shape: Architecture, dropout: float = 0.0) -> None:
        super().__init__()
        self.attention_norm = make_norm(shape.norm, shape.width, shape.bias)
        self.attention = SelfAttention(
            shape.width,
            shape.heads,
            causal=True,
            bias=shape.bias,
            rotary=shape.positions == "rotary",
            qk_norm=shape.qk_norm,
            dropout=dropout,
        )
        self.mlp_norm = make_norm(shape.norm, shape.width, shape.bias)
        self.mlp = FeedForward(shape.width, shape.activation, shape.bias)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cache: KeyValues | None = None, mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cache, mask))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))

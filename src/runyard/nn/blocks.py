"""The pre-norm transformer block."""

import torch
from torch import Tensor, nn

from runyard.nn.activations import activate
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
        return self.down(activate(self.activation, self.up(x)))


class BlockCache:
    """What a block remembers of the tokens that it has seen."""

    def __init__(self, capacity: int) -> None:
        self.attention = KeyValues(capacity)
        self.last_inputs: dict[str, Tensor] = {}  # of each branch, for the token shift


class Block(nn.Module):
    def __init__(self, shape: Architecture, dropout: float = 0.0) -> None:
        super().__init__()
        self.token_shift = shape.token_shift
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

    def forward(self, x: Tensor, cache: BlockCache | None = None, mask: Tensor | None = None) -> Tensor:
        inputs = self._shifted(self.attention_norm(x), "attention", cache)
        x = x + self.dropout(self.attention(inputs, cache.attention if cache else None, mask))
        return x + self.dropout(self.mlp(self._shifted(self.mlp_norm(x), "mlp", cache)))

    def _shifted(self, x: Tensor, branch: str, cache: BlockCache | None) -> Tensor:
        """Half of the channels come from the token before, as in RWKV. It halves the steps on characters."""
        if not self.token_shift:
            return x
        own, passed = x.chunk(2, -1)
        first = torch.zeros_like(passed[:, :1])
        if cache is not None:
            first, cache.last_inputs[branch] = cache.last_inputs.get(branch, first), passed[:, -1:]
        return torch.cat([own, torch.cat([first, passed[:, :-1]], 1)], -1)

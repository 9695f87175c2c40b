"""BERT (Devlin et al., 2019), over one segment of text.

B batch, T tokens, D width, N unpadded tokens. `present` is (B, T), False at the padding after a sequence.
"""

import torch
from torch import Tensor, nn

from runyard.nn.architecture import BertShape
from runyard.nn.blocks import Block
from runyard.nn.unpad import Unpadded


class BertEmbed(nn.Module):
    def __init__(self, shape: BertShape, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab_size, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width)
        self.types = nn.Embedding(shape.token_types, shape.width)
        self.norm = nn.LayerNorm(shape.width, shape.norm_epsilon)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.dropout(self.norm(self.tokens(tokens) + self.types.weight[0] + self.positions(positions)))


class Bert(nn.Module):
    def __init__(self, shape: BertShape, dropout: float = 0.0) -> None:
        super().__init__()
        self.embed = BertEmbed(shape, dropout)
        self.blocks = nn.ModuleList(Block(shape.block(dropout)) for _ in range(shape.layers))
        self.pooler = nn.Linear(shape.width, shape.width)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        """The pooled output, (B, D)."""
        return torch.tanh(self.pooler(self._run(tokens, Unpadded(present), first_only=True)))

    def hidden(self, tokens: Tensor, present: Tensor) -> Tensor:
        """The last layer's states, (B, T, D). Those of padding mean nothing."""
        unpadded = Unpadded(present)
        return unpadded.pad(self._run(tokens, unpadded, first_only=False))

    def _run(self, tokens: Tensor, unpadded: Unpadded, *, first_only: bool) -> Tensor:
        x = self.embed(unpadded.unpad(tokens), unpadded.positions)  # (N, D)
        for block in self.blocks:
            x = block(x, unpadded=unpadded, first_only=first_only and block is self.blocks[-1])
        return x

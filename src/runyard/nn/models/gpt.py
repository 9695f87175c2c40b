"""GPT-2 (Radford et al., 2019), with the options of a modern block.

B batch, T tokens, D width, V vocabulary.
"""

import math
from typing import cast

from torch import Tensor, nn

from runyard.nn.architecture import Architecture
from runyard.nn.blocks import Block, BlockCache
from runyard.nn.kernels.tied_embedding import look_up
from runyard.nn.linear import linear
from runyard.nn.loss import linear_cross_entropy
from runyard.nn.ngrams import Ngrams
from runyard.nn.norms import make_norm

_LARGE_TABLE = 2**18  # elements


class Embed(nn.Module):
    def __init__(self, shape: Architecture, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab_size, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width) if shape.positions == "learned" else None
        self.ngrams = Ngrams(shape.ngrams, shape.ngram_rows, shape.width) if shape.ngrams > 1 else None
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, cache: BlockCache | None = None) -> Tensor:
        """`cache` is the first block's."""
        return self.complete(self.tokens(tokens), tokens, cache)

    def complete(self, x: Tensor, tokens: Tensor, cache: BlockCache | None = None) -> Tensor:
        """Adds all else to `x`, the rows of `tokens` in the token table."""
        if self.ngrams is not None:
            x = x + self.ngrams(tokens, cache)
        if self.positions is not None:
            start = 0 if cache is None else cache.attention.length
            x = x + self.positions.weight[start : start + x.shape[1]]
        return self.dropout(x)


class Head(nn.Module):
    def __init__(self, shape: Architecture, tokens: nn.Embedding) -> None:
        super().__init__()
        self.norm = make_norm(shape.norm, shape.width, shape.bias)
        self.tokens = tokens if shape.tie_embeddings else nn.Embedding(shape.vocab_size, shape.width)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return linear_cross_entropy(self.norm(x), self.tokens.weight, targets)

    def logits(self, x: Tensor) -> Tensor:
        return linear(self.norm(x), self.tokens.weight)


class GPT(nn.Module):
    def __init__(self, shape: Architecture, dropout: float = 0.0) -> None:
        super().__init__()
        self.context = shape.context
        self.embed = Embed(shape, dropout)
        self.blocks = nn.ModuleList(Block(shape.block(dropout)) for _ in range(shape.layers))
        self.head = Head(shape, self.embed.tokens)
        self._initialize()
        parameters = sum(weight.numel() for weight in self.parameters())
        if self.embed.ngrams is not None:  # its rows are only looked up
            parameters -= self.embed.ngrams.table.weight.numel()
        # Of a training step, as PaLM counts them (Chowdhery et al., 2022, appendix B).
        self.operations_per_token = 6 * parameters + 12 * shape.layers * shape.width * shape.context

    def forward(self, tokens: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """`targets` holds the token after each of `tokens`, both (B, T). The loss is a sum."""
        table = self.embed.tokens.weight
        if not (table.is_cpu and table is self.head.tokens.weight and table.numel() >= _LARGE_TABLE):
            return {"loss": self.head(self.hidden(tokens), targets)}
        rows, table = look_up(table, tokens)
        x = self._through_blocks(self.embed.complete(rows, tokens))
        return {"loss": linear_cross_entropy(self.head.norm(x), table, targets)}

    def hidden(self, tokens: Tensor, cache: list[BlockCache] | None = None) -> Tensor:
        """(B, T, D). With a cache, `tokens` continue the ones that it has seen."""
        return self._through_blocks(self.embed(tokens, cache[0] if cache else None), cache)

    def _through_blocks(self, x: Tensor, cache: list[BlockCache] | None = None) -> Tensor:
        for index, block in enumerate(self.blocks):
            x = block(x, cache[index] if cache else None)
        return x

    def logits(self, tokens: Tensor) -> Tensor:
        """(B, T, V)."""
        return self.head.logits(self.hidden(tokens))

    def new_cache(self, capacity: int) -> list[BlockCache]:
        return [BlockCache(capacity) for _ in self.blocks]

    def next_logits(self, tokens: Tensor, cache: list[BlockCache] | None) -> Tensor:
        """(B, V), for the token after the last."""
        return self.head.logits(self.hidden(tokens, cache)[:, -1])

    def _initialize(self) -> None:
        branches = cast(list[Block], list(self.blocks))
        outputs = {layer for block in branches for layer in (block.attention.out, block.mlp.down)}
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                deviation = 0.01 if module is self.embed.positions else 0.02
                nn.init.normal_(
                    module.weight, std=deviation / math.sqrt(len(outputs) if module in outputs else 1)
                )
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        if self.embed.ngrams is not None:  # an n-gram that training never met adds nothing
            nn.init.zeros_(self.embed.ngrams.table.weight)

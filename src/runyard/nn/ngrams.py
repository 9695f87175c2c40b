"""Embeddings of the n-grams that end at each token, hashed into one table.

B batch, T tokens, D width.
"""

import torch
from torch import Tensor, nn

from runyard.nn.blocks import BlockCache

# Checkpoints depend on both primes.
_MULTIPLIER = 1_000_003
_MODULUS = 2**31 - 1


class Ngrams(nn.Module):
    def __init__(self, longest: int, rows: int, width: int) -> None:
        super().__init__()
        self.longest = longest
        self.table = nn.Embedding(rows, width)

    def forward(self, tokens: Tensor, cache: BlockCache | None = None) -> Tensor:
        """(B, T, D): the sum over the n-grams of 2 to `longest` tokens."""
        ids = tokens.long() + 1  # 0 stands for what comes before the first token
        earlier = ids.new_zeros(ids.shape[0], self.longest - 1)
        if cache is not None:
            earlier = cache.last_inputs.get("ngrams", earlier)
        ids = torch.cat([earlier, ids], 1)
        if cache is not None:
            cache.last_inputs["ngrams"] = ids[:, 1 - self.longest :]
        hashes, rows = ids, []
        for _ in range(self.longest - 1):
            ids = ids[:, 1:]
            hashes = (hashes[:, :-1] * _MULTIPLIER + ids) % _MODULUS
            rows.append(hashes[:, -tokens.shape[1] :] % self.table.num_embeddings)
        return self.table(torch.stack(rows)).sum(0)

"""Generates tokens one at a time, with a key-value cache."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Decoder(Protocol):
    context: int

    def new_cache(self, capacity: int) -> Any: ...

    def next_logits(self, tokens: Tensor, cache: Any) -> Tensor:
        """(B, V) after `tokens`, (B, T), which continue the cache. The cache may be None."""


def choose_tokens(
    logits: Tensor, generator: torch.Generator, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    """One token for each row. A temperature of 0 takes the likeliest."""
    if temperature == 0:
        return logits.argmax(-1)
    logits = (logits - logits.amax(-1, keepdim=True)).double() / temperature
    candidates = None
    if top_k is not None or top_p < 1:
        logits, candidates = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = logits.softmax(-1)
    if top_p < 1:  # the fewest tokens whose probabilities reach top_p
        probabilities = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    cumulative = probabilities.cumsum(-1)
    draws = torch.rand(len(logits), 1, generator=generator, dtype=cumulative.dtype) * cumulative[:, -1:]
    chosen = torch.searchsorted(cumulative, draws, right=True)
    return (chosen if candidates is None else candidates.gather(1, chosen))[:, 0]


@torch.no_grad()
def generate(
    model: Decoder,
    prompts: Tensor,
    length: int,
    *,
    seed: int = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    banned: Sequence[int] = (),
    cached: bool = True,
) -> Tensor:
    """`length` more tokens for each of `prompts`, as (B, length).

    When the context is full, its oldest quarter is dropped at once: dropping one token at a time would
    move every position, and so void the cache, at each step.
    """
    generator = torch.Generator().manual_seed(seed)
    given = prompts.shape[1]
    tokens = torch.cat([prompts, prompts.new_zeros(len(prompts), length)], 1)
    start = fed = max(0, given - model.context)
    cache = None
    for end in range(given, given + length):
        if end - start > model.context:
            start, cache = end - (model.context - model.context // 4), None
        if cache is None:
            fed = start
            cache = model.new_cache(min(model.context, given + length)) if cached else None
        logits = model.next_logits(tokens[:, fed:end], cache).float().cpu()
        fed = end
        logits[:, list(banned)] = -torch.inf
        tokens[:, end] = choose_tokens(logits, generator, temperature, top_k, top_p)
    return tokens[:, given:]

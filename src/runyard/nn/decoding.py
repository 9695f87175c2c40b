"""Generates tokens one at a time, with a key-value cache.

B batch, T tokens, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from runyard.nn.blocks import BlockCache


class Decoder(Protocol):
    context: int

    def new_cache(self, capacity: int) -> list[BlockCache]: ...

    def next_logits(self, tokens: Tensor, cache: list[BlockCache] | None, /) -> Tensor:
        """(B, V) after `tokens`, (B, T), which continue the cache."""


class ConditionalDecoder(Protocol):
    """Its tokens also depend on something for each row, such as a latent code or an `Encoded` source."""

    context: int

    def new_cache(self, capacity: int) -> list[BlockCache]: ...

    def next_logits(self, tokens: Tensor, cache: list[BlockCache] | None, condition: Any, /) -> Tensor: ...


def select_rows(cache: Sequence[BlockCache], rows: Tensor) -> None:
    """Keep these rows of the batch, in this order. A row may repeat."""
    for layer in cache:
        layer.select(rows)


def choose_tokens(
    logits: Tensor, draws: Tensor, temperature: float, top_k: int | None, top_p: float
) -> Tensor:
    """One token for each row, by its draw from [0, 1). A temperature of 0 takes the likeliest."""
    if temperature == 0:
        return logits.max(-1).indices  # on a CPU, argmax takes four times as long
    logits = logits.float().cpu()  # a GPU's cumulative sum is not repeatable
    logits = (logits - logits.amax(-1, keepdim=True)).double() / temperature
    candidates = None
    if top_k is not None or top_p < 1:
        logits, candidates = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = logits.softmax(-1)
    if top_p < 1:  # the fewest tokens whose probabilities reach top_p
        probabilities = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    cumulative = probabilities.cumsum(-1)
    chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return (chosen if candidates is None else candidates.gather(1, chosen))[:, 0]


@torch.no_grad()
def generate(
    model: Decoder | ConditionalDecoder,
    prompts: Tensor,
    length: int,
    *,
    condition: Any = None,
    end: int | None = None,
    limits: Tensor | None = None,
    seed: int | Sequence[int] = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    banned: Sequence[int] = (),
    cached: bool = True,
) -> Tensor:
    """`length` more tokens for each of `prompts`, as (B, length). `condition[rows]` must select its rows.

    A row that emits `end` leaves the batch, and the rest of its result is `end` too. Row b is made to emit
    it as its token number `limits[b]` at the latest, and no row goes past `length` without it. With a
    seed for each row, its tokens do not depend on which other rows are in the batch.

    When the context is full, its oldest quarter is dropped at once: dropping one token at a time would
    move every position, and so void the cache, at each step.
    """
    next_logits: Callable[..., Tensor] = model.next_logits
    conditions = [] if condition is None else [condition]
    count, given = prompts.shape
    draws = _uniform_draws(seed, count, length)
    tokens = torch.cat([prompts, prompts.new_full((count, length), end or 0)], 1)
    live = torch.arange(count, device=prompts.device)
    limits = torch.full_like(live, length) if limits is None else limits.to(live.device).clamp(max=length)
    banned_ids = torch.tensor(list(banned), dtype=torch.long, device=live.device)
    start = fed = max(0, given - model.context)
    cache = None
    for place in range(given, given + length):
        if place - start > model.context:
            start, cache = place - (model.context - model.context // 4), None
        if cache is None:
            fed = start
            cache = model.new_cache(min(model.context, given + length)) if cached else None
        logits = next_logits(tokens[live, fed:place], cache, *conditions)
        logits.index_fill_(1, banned_ids, -torch.inf)
        fed = place
        chosen = choose_tokens(logits, draws[place - given], temperature, top_k, top_p).to(live.device)
        if end is not None:
            chosen = chosen.masked_fill(limits[live] <= place - given + 1, end)
        tokens[live, place] = chosen
        if end is not None and len(rows := (chosen != end).nonzero()[:, 0]) < len(live):
            if not len(rows):
                break
            live, draws, conditions = live[rows], draws[:, rows.cpu()], [each[rows] for each in conditions]
            select_rows(cache or (), rows)
    return tokens[:, given:]


def before_end(tokens: Tensor, end: int) -> list[list[int]]:
    """Each row of `generate`'s result, without its end tokens."""
    return [row[: row.index(end)] for row in tokens.tolist()]


def _uniform_draws(seed: int | Sequence[int], count: int, length: int) -> Tensor:
    """(length, B), on the CPU, so that a seed means the same on any device."""
    if not isinstance(seed, int):
        return torch.cat([_uniform_draws(own, 1, length) for own in seed], 1)
    return torch.rand(length, count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)

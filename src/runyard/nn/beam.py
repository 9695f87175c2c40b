"""Beam search, with a key-value cache. Finished rows leave the batch.

B rows that are still searched, W beams of each, V vocabulary.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runyard.nn.decoding import ConditionalDecoder, select_rows


@torch.no_grad()
def beam_search(
    model: ConditionalDecoder,
    prompts: Tensor,
    *,
    condition: Any,
    end: int,
    limits: Tensor,
    beam_size: int,
    length_penalty: float = 1.0,
    banned: Sequence[int] = (),
) -> list[list[int]]:
    """The best continuation of each prompt, without its end token. `condition[rows]` must select its rows.

    A hypothesis scores the sum of its log probabilities over `length ** length_penalty`, the end token
    included. Row b's search stops once `beam_size` have finished, or at `limits[b]` tokens, where all end.
    """
    device, (count, given) = prompts.device, prompts.shape
    best: list[tuple[float, list[int]]] = [(-math.inf, [])] * count
    live, limits = torch.arange(count, device=device), limits.to(device)
    finished = torch.zeros_like(live)
    tokens, scores = prompts, torch.zeros(count, 1, device=device)  # (B * W, T) and (B, W); W starts at 1
    longest = int(limits.max())
    cache = model.new_cache(given + longest)
    banned_ids = torch.tensor(list(banned), dtype=torch.long, device=device)
    for length in range(1, longest + 1):
        logits = model.next_logits(tokens if length == 1 else tokens[:, -1:], cache, condition)
        log_probabilities = logits.float().log_softmax(-1).index_fill_(1, banned_ids, -torch.inf)
        totals = scores[:, :, None] + log_probabilities.unflatten(0, scores.shape)  # (B, W, V)
        _, width, vocabulary = totals.shape
        must_end = limits[live] <= length
        totals.masked_fill_(
            must_end[:, None, None] & (torch.arange(vocabulary, device=device) != end), -torch.inf
        )

        # Each beam has one way to end, so this many candidates always leave enough that go on.
        candidates, choices = totals.flatten(1).topk(min(beam_size + width, width * vocabulary))
        parents = choices // vocabulary + width * torch.arange(len(live), device=device)[:, None]
        words = choices % vocabulary
        ending = ((words == end) & candidates.isfinite())[:, :beam_size]
        finished[live] += ending.sum(1)
        for row, rank in ending.nonzero().tolist():
            score, origin = float(candidates[row, rank]) / length**length_penalty, int(live[row])
            if score > best[origin][0]:
                best[origin] = (score, tokens[parents[row, rank], given:].tolist())

        going_on = (finished[live] < beam_size) & ~must_end
        if not going_on.any():
            break
        scores, ranks = candidates.masked_fill(words == end, -torch.inf).topk(min(beam_size, words.shape[1]))
        rows, chosen = (part.gather(1, ranks)[going_on].flatten() for part in (parents, words))
        live, scores, condition = live[going_on], scores[going_on], condition[rows]
        tokens = torch.cat([tokens[rows], chosen[:, None]], 1)
        select_rows(cache, rows)
    return [continuation for _, continuation in best]

"""Causal attention as plain matrix products, in bands of queries that skip most of the masked half.

In bf16 on a CPU, PyTorch's fused kernel takes two to eight times as long for a training step.
N is batch times heads, T tokens, E head size.
"""

from typing import Any

import torch
from torch import Tensor

MAX_LENGTH = 2048  # the probabilities are kept for the backward pass, and grow with the square of this
_BAND = 128


def banded_causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """All three, and the result, are (B, H, T, E)."""
    flat = (part.flatten(0, 1).contiguous() for part in (queries, keys, values))
    return _BandedAttention.apply(*flat).view(queries.shape)


class _BandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        length, scale = queries.shape[1], queries.shape[2] ** -0.5
        future = queries.new_full((min(_BAND, length),) * 2, -torch.inf).triu_(1)
        queries = queries * scale
        outputs, probabilities = [], []
        for start in range(0, length, _BAND):
            end = min(start + _BAND, length)
            scores = queries[:, start:end] @ keys[:, :end].mT  # (N, band, end)
            scores[:, :, start:] += future[: end - start, : end - start]
            probabilities.append(scores.softmax(-1))
            outputs.append(probabilities[-1] @ values[:, :end])
        ctx.save_for_backward(queries, keys, values, *probabilities)
        return _join(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values, *probabilities = ctx.saved_tensors
        gradient = gradient.contiguous()
        query_gradients: list[Tensor] = []
        for band in reversed(probabilities):  # the last band sees every key, so it starts the sums
            end = band.shape[2]
            rows = slice(end - band.shape[1], end)
            band_gradient = gradient[:, rows] @ values[:, :end].mT
            score_gradient = torch._softmax_backward_data(band_gradient, band, -1, band.dtype)
            for_keys, for_values = score_gradient.mT @ queries[:, rows], band.mT @ gradient[:, rows]
            if not query_gradients:
                key_gradient, value_gradient = for_keys, for_values
            else:
                key_gradient[:, :end] += for_keys
                value_gradient[:, :end] += for_values
            query_gradients.insert(0, score_gradient @ keys[:, :end])
        return _join(query_gradients).mul_(queries.shape[2] ** -0.5), key_gradient, value_gradient


def _join(bands: list[Tensor]) -> Tensor:
    return bands[0] if len(bands) == 1 else torch.cat(bands, 1)

"""Multi-head attention: causal or not, masked, over itself or another sequence, with a cache.

B batch, T queries, S keys, H heads, E head size, D width. In a mask, True means "may attend".
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn import cpu_attention
from runyard.nn.norms import rms_normalize


class KeyValues:
    """One layer's keys and values so far, (B, H, S, E), in buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._buffers: tuple[Tensor, Tensor] | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._buffers is None:
            shape = (*keys.shape[:2], self.capacity, keys.shape[3])
            self._buffers = (keys.new_empty(shape), values.new_empty(shape))
        all_keys, all_values = self._buffers
        start, self.length = self.length, self.length + keys.shape[2]
        all_keys[:, :, start : self.length] = keys
        all_values[:, :, start : self.length] = values
        return all_keys[:, :, : self.length], all_values[:, :, : self.length]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    causal: bool,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """(B, H, T, E). If `causal`, the queries are the last T of the S positions."""
    length, seen = queries.shape[2], keys.shape[2]
    causal = causal and length > 1
    if causal and (mask is not None or length != seen):
        earlier = torch.ones(length, seen, dtype=torch.bool, device=queries.device).tril(seen - length)
        mask, causal = earlier if mask is None else mask & earlier, False
    trains_in_bf16 = queries.requires_grad and queries.dtype == keys.dtype == values.dtype == torch.bfloat16
    if causal and queries.is_cpu and trains_in_bf16 and not dropout and length <= cpu_attention.MAX_LENGTH:
        return cpu_attention.banded_causal_attention(queries, keys, values)
    return F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal=causal)


def rotate(x: Tensor, start: int) -> Tensor:
    """Rotary positions (Su et al., 2021) for (..., T, E), whose first position is `start`."""
    length, size = x.shape[-2:]
    table = _turns.__wrapped__ if torch.compiler.is_compiling() else _turns
    cos, sin = table(start, length, size, x.dtype, x.device)
    return x * cos + x.roll(size // 2, -1) * sin


@functools.lru_cache(maxsize=4)
def _turns(
    start: int, length: int, size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    frequencies = 10000 ** (-torch.arange(0, size, 2, device=device) / size)
    angles = torch.arange(start, start + length, device=device)[:, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


class SelfAttention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        causal: bool,
        bias: bool = True,
        rotary: bool = False,
        qk_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.heads, self.causal, self.dropout = heads, causal, dropout
        self.rotary, self.qk_norm = rotary, qk_norm
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)

    def forward(self, x: Tensor, cache: KeyValues | None = None, mask: Tensor | None = None) -> Tensor:
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)  # (B, H, T, E)
        if x.is_cpu and (self.qk_norm or self.rotary):  # a CPU is slow over short, scattered rows
            queries, keys = queries.contiguous(), keys.contiguous()
        if self.qk_norm:
            queries, keys = rms_normalize(queries), rms_normalize(keys)
        if self.rotary:
            start = 0 if cache is None else cache.length
            queries, keys = rotate(queries, start), rotate(keys, start)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        dropout = self.dropout if self.training else 0.0
        mixed = attend(queries, keys, values, causal=self.causal, mask=mask, dropout=dropout)
        return self.out(mixed.transpose(1, 2).flatten(2))

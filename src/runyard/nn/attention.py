"""Multi-head attention: causal or not, masked, over itself or another sequence, with a cache.

B batch, T queries, S keys, H heads, E head size, D width, N unpadded tokens.
In a mask, True means "may attend".
"""

import functools
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn import kernels
from runyard.nn.kernels import cpu_attention
from runyard.nn.linear import Linear
from runyard.nn.norms import rms_normalize
from runyard.nn.unpad import Unpadded

_SHORT = 128  # keys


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

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order. A row may repeat."""
        if self._buffers is not None:
            keys, values = (part[:, :, : self.length].index_select(0, rows) for part in self._buffers)
            self._buffers, self.length = None, 0
            self.extend(keys, values)


@dataclass(frozen=True)
class Encoded:
    """The sequences that cross-attention reads."""

    states: Tensor  # (B, S, D)
    present: Tensor  # (B, S), False at padding

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(self.states[rows], self.present[rows])


class EncodedKeyValues:
    """One layer's keys and values of an `Encoded`, computed at their first use."""

    def __init__(self) -> None:
        self.parts: tuple[Tensor, ...] = ()

    def select(self, rows: Tensor) -> None:
        self.parts = tuple(part.index_select(0, rows) for part in self.parts)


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
    if not causal and queries.is_cpu and trains_in_bf16 and seen <= _SHORT:
        return _short_attention(queries, keys, values, mask, dropout)
    return F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal=causal)


def _short_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dropout: float
) -> Tensor:
    """Over sentences in bf16 on a CPU, the fused kernel's backward pass takes up to eight times as long."""
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT  # (B, H, T, S)
    if mask is not None:
        scores = scores + scores.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    return F.dropout(scores.softmax(-1), dropout) @ values


def rotate(x: Tensor, start: int) -> Tensor:
    """Rotary positions (Su et al., 2021) for (..., T, E), whose first position is `start`."""
    length, size = x.shape[-2:]
    # A CUDA graph would go on reading a table that the cache has dropped.
    is_recorded = torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    # XLA would round a new table and a cached one differently, and a resumed run starts with a new one.
    table = _turns.__wrapped__ if is_recorded or x.device.type == "xla" else _turns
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
        inner_width: int | None = None,
        qkv_bias: bool = True,
    ) -> None:
        """The heads together are `width` wide unless stated."""
        super().__init__()
        self.heads, self.causal, self.dropout = heads, causal, dropout
        self.rotary, self.qk_norm = rotary, qk_norm
        inner = inner_width or width
        self.qkv = Linear(width, 3 * inner, bias and qkv_bias)
        self.out = Linear(inner, width, bias)

    def forward(
        self,
        x: Tensor,
        cache: KeyValues | None = None,
        mask: Tensor | None = None,
        *,
        unpadded: Unpadded | None = None,
        slot: Tensor | None = None,
    ) -> Tensor:
        """`x` is (B, T, D), or (N, D) with `unpadded`, which then masks the padding.

        `slot`, (B, D), goes before the keys and the values as it is, unless the cache holds it already.
        """
        qkv = self.qkv(x)
        if cache is None and mask is None and unpadded is None and slot is None and self._suits_kernel(qkv):
            mixed, _ = kernels.loaded["causal_attention"](qkv.unflatten(-1, (3, self.heads, -1)))
            return self.out(mixed.flatten(2))
        queries, keys, values = _split_heads(qkv, 3, self.heads, unpadded)
        if x.is_cpu and (self.qk_norm or self.rotary):  # a CPU is slow over short, scattered rows
            queries, keys = queries.contiguous(), keys.contiguous()
        if self.qk_norm:
            queries, keys = rms_normalize(queries), rms_normalize(keys)
        start = 0 if cache is None else cache.length
        if self.rotary:
            first = start or int(slot is not None)
            queries, keys = rotate(queries, first), rotate(keys, first)
        if unpadded is not None and not self.causal:  # a causal query never reaches the padding after it
            mask = unpadded.mask if mask is None else mask & unpadded.mask
        if slot is not None:
            mask = None if mask is None else F.pad(mask, (1, 0), value=True)
            if not start:
                extra = slot.to(keys.dtype).unflatten(-1, (self.heads, 1, -1))  # (B, H, 1, E)
                keys, values = torch.cat([extra, keys], 2), torch.cat([extra, values], 2)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        dropout = self.dropout if self.training else 0.0
        mixed = attend(queries, keys, values, causal=self.causal, mask=mask, dropout=dropout)
        return self.out(_join_heads(mixed, unpadded))

    def _suits_kernel(self, qkv: Tensor) -> bool:
        """GPT-2's attention without dropout, in 16 bits and whole tiles."""
        return (
            qkv.is_cuda
            and "causal_attention" in kernels.loaded
            and self.causal
            and not (self.rotary or self.qk_norm or (self.training and self.dropout))
            and qkv.dtype in (torch.bfloat16, torch.float16)
            and qkv.shape[1] % 64 == 0
            and qkv.shape[2] == 3 * self.heads * 64
        )


class CrossAttention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        encoded_width: int | None = None,
        inner_width: int | None = None,
    ) -> None:
        """The sequence that is read, and the heads together, are `width` wide unless stated."""
        super().__init__()
        self.heads, self.dropout = heads, dropout
        inner = inner_width or width
        self.query = Linear(width, inner, bias)
        self.key_value = Linear(encoded_width or width, 2 * inner, bias)
        self.out = Linear(inner, width, bias)

    def forward(
        self,
        x: Tensor,
        encoded: Encoded,
        cache: EncodedKeyValues | None = None,
        *,
        unpadded: Unpadded | None = None,
    ) -> Tensor:
        """`x` is (B, T, D), or (N, D) with `unpadded`."""
        (queries,) = _split_heads(self.query(x), 1, self.heads, unpadded)
        if cache is None:
            keys, values = self._project(encoded)
        else:
            cache.parts = cache.parts or tuple(part.contiguous() for part in self._project(encoded))
            keys, values = cache.parts
        mask, dropout = encoded.present[:, None, None, :], self.dropout if self.training else 0.0
        mixed = attend(queries, keys, values, causal=False, mask=mask, dropout=dropout)
        return self.out(_join_heads(mixed, unpadded))

    def _project(self, encoded: Encoded) -> list[Tensor]:
        return _split_heads(self.key_value(encoded.states), 2, self.heads, None)


def _split_heads(x: Tensor, parts: int, heads: int, unpadded: Unpadded | None) -> list[Tensor]:
    """From (B, T, parts * D) or (N, parts * D) to `parts` of (B, H, T, E)."""
    padded = x if unpadded is None else unpadded.pad(x)
    return [part.transpose(1, 2) for part in padded.unflatten(-1, (parts, heads, -1)).unbind(2)]


def _join_heads(x: Tensor, unpadded: Unpadded | None) -> Tensor:
    padded = x.transpose(1, 2).flatten(2)
    return padded if unpadded is None else unpadded.unpad(padded)

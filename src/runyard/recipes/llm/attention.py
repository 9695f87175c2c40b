"""Attention over a packed tree, as one of the implementations that a `transformers` model can be given.

H query heads, N nodes, E head size. A mask is True where a query may see a key.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from runyard.recipes.llm.tree import Band, Tree

IMPLEMENTATION = "runyard_tree"

_SHORT = 512  # keys among which a mask is quicker than the causal kernel, which needs the ancestors' rows too
_NOT_IMPLEMENTED = ("softcap", "s_aux", "position_bias", "head_mask", "indices")


class TreeAttention:
    """One pass's bands and masks, which all layers share."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._keys = torch.from_numpy(np.concatenate([band.keys for band in tree.bands])).to(device)
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor | None]] = {}
        self.windows: list[int | None] = []  # that the layers have asked for
        self.ignored: set[str] = set()  # what else they have asked for, which makes the result wrong

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """(1, H, N, E) gives (1, N, H, E). Keys and values may have fewer heads."""
        self.windows.append(window)
        bands, dtype = self._tree.bands, value.dtype
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = [self._mask(band, window, dtype) for band in bands]
        lengths = [len(band.keys) for band in bands]
        queries = query.to(dtype).transpose(1, 2).split([band.size for band in bands], 1)
        keys = key.to(dtype).transpose(1, 2).index_select(1, self._keys).split(lengths, 1)
        values = value.transpose(1, 2).index_select(1, self._keys).split(lengths, 1)
        parts = zip(queries, keys, values, self._masks[window, dtype], strict=True)
        return torch.cat([_attend(*part, scale) for part in parts], 1)

    def _mask(self, band: Band, window: int | None, dtype: torch.dtype) -> Tensor | None:
        """What is added to the scores. A long chain needs none, so its memory does not grow as a square."""
        length = len(band.keys)
        if band.is_chain and length > _SHORT and (window is None or length <= window):
            return None
        keys, queries = band.keys[None], band.keys[-band.size :, None]
        sees = (keys <= queries) & (queries < self._tree.ends[keys])
        if window is not None:
            sees &= self._tree.positions[keys] > self._tree.positions[queries] - window
        hidden = torch.from_numpy(~sees).to(self._device)
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """All are (1, tokens, heads, E)."""
    size = query.shape[1]
    if mask is None:
        query = F.pad(query, (0, 0, 0, 0, key.shape[1] - size, 0))
    elif not query.is_cpu:  # a GPU's fused kernel takes a mask or grouped heads, but not both
        key, value = (part.repeat_interleave(query.shape[2] // part.shape[2], 2) for part in (key, value))
    output = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=key.shape[2] != query.shape[2],
    ).transpose(1, 2)
    return output[:, -size:] if mask is None else output


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_attention: TreeAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    tree_attention.ignored.update(name for name in _NOT_IMPLEMENTED if others.get(name) is not None)
    if attention_mask is not None:
        tree_attention.ignored.add("mask")
    return tree_attention.attend(query, key, value, scaling, sliding_window), None


AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(_tree_attention))  # bands always differ

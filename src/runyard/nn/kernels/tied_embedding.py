"""Looks tokens up in a table that is also the output layer, with one gradient for both uses.

Autograd would fill a second table with zeros for the few rows that were looked up, and add the two.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def look_up(table: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens' rows, and the table for the output layer, whose gradient is then added to in place."""
    return _LookUp.apply(table, tokens)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        return F.embedding(tokens, table), table.view_as(table)

    @staticmethod
    def backward(ctx: Any, for_rows: Tensor, for_table: Tensor) -> tuple[Tensor, None]:
        distinct, places = ctx.saved_tensors[0].flatten().unique(return_inverse=True)
        wide = for_rows.flatten(0, -2).to(torch.promote_types(for_rows.dtype, torch.float32))
        sums = wide.new_zeros(len(distinct), wide.shape[1]).index_add_(0, places, wide)
        return for_table.index_add_(0, distinct, sums.to(for_table.dtype)), None

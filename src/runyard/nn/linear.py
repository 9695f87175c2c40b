"""The linear layer, with faster products for the few rows that generation brings.

On AMD processors, PyTorch's library for float32 multiplies one row on one thread, and a few rows at under
half of its usual rate.
"""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_ROWS = 48
# The weights from which each way gains more than it costs to call.
_LARGE_FOR_ONE, _LARGE_FOR_FEW = 2**19, 3 * 2**19


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() or not _has_few_rows(x, weight):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    product = _one_row(rows, weight) if rows.shape[0] == 1 else _few_rows(rows, weight)
    return (product if bias is None else product.add_(bias)).view(*x.shape[:-1], -1)


def _has_few_rows(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and 0 < (rows := x.numel() // x.shape[-1]) <= _FEW_ROWS
        and weight.numel() >= (_LARGE_FOR_ONE if rows == 1 else _LARGE_FOR_FEW)
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and _is_mkl_on_amd()
    )


def _one_row(row: Tensor, weight: Tensor) -> Tensor:
    """As a batch of products, which the threads share."""
    outputs, inputs = weight.shape
    parts = min(torch.get_num_threads(), outputs)
    if rest := outputs % parts:
        return torch.cat([_one_row(row, weight[:-rest]), F.linear(row, weight[-rest:])], 1)
    return torch.bmm(row.expand(parts, 1, inputs), weight.reshape(parts, -1, inputs).mT).view(1, outputs)


def _few_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """oneDNN rearranges its second matrix before each product, so that is made the small one."""
    return torch.ops.mkldnn._linear_pointwise(weight, rows.contiguous(), None, "none", [], "").T.contiguous()


@functools.cache
def _is_mkl_on_amd() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    description = Path("/proc/cpuinfo")
    return has_both and description.exists() and "AuthenticAMD" in description.read_text()

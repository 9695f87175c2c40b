"""fp16 on a CPU, where PyTorch's own products are tens of times slower than those in float32."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
_PRODUCTS = {
    *(getattr(_aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")),
    _aten.convolution.default,
    _aten.convolution_backward.default,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_IN_PLACE = {_aten.addmm_.default: _aten.addmm.default, _aten.baddbmm_.default: _aten.baddbmm.default}


class WideProducts(TorchDispatchMode):
    """Multiplies fp16 tensors in float32 and rounds the result, as a GPU's tensor cores do."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = function in _PRODUCTS or function in _IN_PLACE or function is _ATTENTION
        if not is_product or args[0].dtype != torch.float16:
            return function(*args, **kwargs)
        wide_args, wide_kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        result = _IN_PLACE.get(function, function)(*wide_args, **wide_kwargs)
        if function in _IN_PLACE:
            return args[0].copy_(result)
        if function is _ATTENTION:  # its second result is float32 in any precision
            return result[0].half(), result[1]
        return tree_map_only(Tensor, Tensor.half, result)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor

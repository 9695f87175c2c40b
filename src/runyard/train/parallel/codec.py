"""Plain values as bytes, for other ranks. Unlike a pickle, reading a message cannot run code."""

import io
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch
from msgspec.msgpack import Ext

from runyard.base.errors import UserError

_TUPLE, _DICT, _ARRAY, _TENSOR = range(4)
_ATOMS = (type(None), bool, int, float, str, bytes)


def encode(value: Any) -> bytes:
    return msgspec.msgpack.encode(_tagged(value))


def decode(message: bytes | memoryview) -> Any:
    return msgspec.msgpack.decode(message, ext_hook=_untagged)


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is list:
        return [_tagged(item) for item in value]
    if kind is tuple:
        return Ext(_TUPLE, encode(list(value)))
    if kind is dict:
        return Ext(_DICT, encode([list(pair) for pair in value.items()]))
    if isinstance(value, np.generic):
        return _tagged(value.item())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return Ext(_ARRAY, file.getvalue())
    if isinstance(value, torch.Tensor):
        return Ext(_TENSOR, safetensors.torch.save({"": value.detach().cpu().contiguous()}))
    raise UserError(
        f"a value of the type {kind.__name__} cannot pass between processes. A recipe's rows may hold "
        "numbers, texts, lists, tuples, dicts, arrays and tensors."
    )


def _untagged(tag: int, data: memoryview) -> Any:
    if tag == _ARRAY:
        return np.load(io.BytesIO(data), allow_pickle=False)
    if tag == _TENSOR:
        return safetensors.torch.load(bytes(data))[""]
    return tuple(decode(data)) if tag == _TUPLE else dict(decode(data))

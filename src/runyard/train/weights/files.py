"""Safetensors files, written and read one tensor at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from runyard.base.errors import UserError

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def stored_order(tensors: Mapping[str, Tensor]) -> list[str]:
    return sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # keeps each aligned


def write_tensors(path: Path, tensors: Mapping[str, Tensor], values: Iterable[Tensor] | None = None) -> None:
    """With `values`, which come in the `stored_order`, `tensors` gives only the shapes and types.

    The library's writer first copies every tensor off the GPU, and hides a full disk's errno.
    """
    names = stored_order(tensors)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in values or (tensors[name] for name in names):
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def read_tensors(paths: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """The tensors may share the file's pages: copy what is to be kept."""
    for path in paths:
        try:
            with safetensors.safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    yield name, file.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is not a whole safetensors file: {error}.") from None

"""Safetensors files, written and read one tensor at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor

from runyard.base.errors import UserError

DTYPES = {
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


class TensorFile(NamedTuple):
    size: int
    pieces: Iterator[Tensor]  # of bytes, none empty, which may still be on a GPU


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """The library's writer first copies every tensor off the GPU, and hides a full disk's errno."""
    with path.open("wb") as file:
        file.writelines(map(as_buffer, tensor_file(tensors).pieces))


def tensor_file(tensors: Mapping[str, Tensor], values: Iterable[Tensor] | None = None) -> TensorFile:
    """With `values`, which come in the `stored_order`, `tensors` gives only the shapes and types."""
    names = stored_order(tensors)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    start = bytearray(len(encoded).to_bytes(8, "little") + encoded)

    def pieces() -> Iterator[Tensor]:
        yield torch.frombuffer(start, dtype=torch.uint8)
        for tensor in values or (tensors[name] for name in names):
            if tensor.numel():
                own = tensor.detach() if tensor.is_cuda else tensor.detach().cpu()
                yield own.contiguous().view(-1).view(torch.uint8)

    return TensorFile(len(start) + offset, pieces())


def as_buffer(piece: Tensor) -> memoryview:
    return piece.cpu().numpy().data


def read_tensors(paths: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """The tensors may share the file's pages: copy what is to be kept."""
    for path in paths:
        try:
            with safetensors.safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    yield name, file.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is not a whole safetensors file: {error}.") from None

import pytest
import safetensors.torch
import torch

from runyard.base.errors import UserError
from runyard.train.weights.files import read_tensors, write_tensors


def test_the_library_reads_what_runyard_writes(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "transposed": torch.randn(3, 5).T,
        "half": torch.randn(3).bfloat16(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 4),
    }
    write_tensors(tmp_path / "file", tensors)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


def test_a_cut_file_is_named(tmp_path):
    write_tensors(file := tmp_path / "cut.safetensors", {"a": torch.ones(99)})
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"cut\.safetensors is not a whole"):
        list(read_tensors([file]))

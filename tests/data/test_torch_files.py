import pickle
from unittest import mock

import pytest
import torch

from runyard.base.errors import UserError
from runyard.data.torch_files import load_restricted

# What PyTorch 2.16 says of every file that is not a zip.
REFUSAL = "Cannot use ``weights_only=True`` with a checkpoint that is not in the zipfile format, such as one"


def test_an_old_file_that_pytorch_refuses_is_not_called_damaged(tmp_path):
    torch.save(torch.zeros(2), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    with mock.patch("torch.load", side_effect=pickle.UnpicklingError(REFUSAL)):
        with pytest.raises(UserError, match=r"old\.pth is in the format of PyTorch before 1\.6.*pip install"):
            load_restricted(tmp_path / "old.pth")
        with pytest.raises(UserError, match=r"page\.pth is cut off or damaged"):
            load_restricted(tmp_path / "page.pth")

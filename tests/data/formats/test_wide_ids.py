import gzip

import numpy as np
import pytest

from runyard.base.errors import UserError
from runyard.data.formats import open_tokens


@pytest.mark.parametrize("vocabulary", [4, 256, 50_257, 151_936])
@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_a_bin_of_wide_ids_is_refused_with_the_setting_that_reads_it(tmp_path, dtype, vocabulary):
    ids = np.random.default_rng(0).integers(vocabulary, size=100).astype(dtype)
    ids.tofile(path := tmp_path / "train.bin")
    with pytest.raises(UserError, match=f"data.dtype={dtype}"):
        open_tokens(path)
    assert open_tokens(path, dtype).tokens.tolist() == ids.tolist()


@pytest.mark.parametrize("vocabulary", [2, 4, 65, 256, 50_257])
def test_a_bin_of_uint16_ids_needs_no_setting(tmp_path, vocabulary):
    ids = np.random.default_rng(0).integers(vocabulary, size=100).astype("uint16")
    ids.tofile(tmp_path / "train.bin")
    assert open_tokens(tmp_path / "train.bin").tokens.tolist() == ids.tolist()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">i4", "int64"])
def test_a_npy_of_ids_is_read(tmp_path, dtype):
    np.save(path := tmp_path / "a.npy", np.arange(200).astype(dtype))
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress(path.read_bytes()))
    for name in ("a.npy", "a.npy.gz"):
        assert open_tokens(tmp_path / name).tokens.tolist() == list(range(200))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match="cut off"):
        open_tokens(path)


@pytest.mark.parametrize("array", [np.ones(4), np.ones((2, 2), int), np.array([{}])])
def test_a_npy_of_anything_else_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UserError, match="one-dimensional array of integers"):
        open_tokens(tmp_path / "a.npy")

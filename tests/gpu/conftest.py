import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def device():
    """TEST_DEVICE=cpu tries the tests that train where there is no GPU."""
    import torch

    name = os.environ.get("TEST_DEVICE")
    if name is None and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return name or "cuda"

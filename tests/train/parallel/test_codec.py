import collections
import math

import numpy as np
import pytest
import torch

from runyard.base.errors import UserError
from runyard.train.parallel.codec import decode, encode


def test_plain_values_arrive_as_they_were():
    value = [{("en", "fr"): (1, [2.5, None]), 3: b"\0"}, "é", math.inf, True, ()]
    assert decode(encode(value)) == value
    array, tensor, number = decode(
        encode([np.eye(3, dtype="i2")[:, 1], torch.eye(2).bfloat16().T, np.int64(4)])
    )
    assert (array.dtype, array.tolist(), number) == ("i2", [0, 1, 0], 4)
    torch.testing.assert_close(tensor, torch.eye(2).bfloat16())


@pytest.mark.parametrize("value", [collections.Counter(), np.array([print]), {"a": [object()]}])
def test_what_would_need_a_pickle_is_refused(value):
    with pytest.raises(UserError, match="cannot pass between processes"):
        encode(value)

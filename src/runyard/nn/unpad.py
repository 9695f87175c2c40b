"""A padded batch as one list of tokens, so that only attention computes anything for padding.

B batch, T the longest length, N unpadded tokens.
"""

from torch import Tensor

# A CPU compiles a bf16 product anew for each shape, which takes longer than a small model's product.
_MULTIPLE = 16


class Unpadded:
    """Moves tensors between (B, T, ...) and (N, ...).

    A few padding positions stay in, to round N up. So unpad the targets too, with their padding ignored.
    """

    def __init__(self, present: Tensor) -> None:
        """`present` is (B, T), True at a token and False at the padding after it."""
        self.shape = present.shape
        self.mask = present[:, None, None, :]  # over keys, as `attend` takes it
        kept = present.flatten().clone()
        kept[(~kept).nonzero()[: -int(kept.sum()) % _MULTIPLE, 0]] = True
        self._index = kept.nonzero()[:, 0]
        self._is_dense = len(self._index) == present.numel()
        self.rows = self._index // self.shape[1]  # (N,): the sequence that each token is in
        self.positions = self._index % self.shape[1]  # (N,): its place there

    def unpad(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self._is_dense else flat.index_select(0, self._index)

    def pad(self, flat: Tensor) -> Tensor:
        """What the result holds at padding is finite, but need not be zero."""
        if not self._is_dense:
            zeros = flat.new_zeros(self.shape.numel(), *flat.shape[1:])
            flat = zeros.index_copy_(0, self._index, flat)
        return flat.unflatten(0, self.shape)

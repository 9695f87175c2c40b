"""Batches of samples that are about equally long, as a function of the step."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runyard.data.order import derive_seed


class LengthBuckets:
    """An epoch is cut into buckets of `bucket_batches` batches, and each is sorted, longest first.

    A short last batch is dropped, unless it is the only one. Without `shuffle` every epoch is the same; with
    it, samples are shuffled before they are bucketed and batches afterwards.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int,
        seed: int,
        *,
        shuffle: bool = True,
        bucket_batches: int = 100,
    ) -> None:
        self._lengths = np.asarray(lengths, np.int64)
        self._batch_size = min(batch_size, len(self._lengths))
        self._seed, self._shuffle, self._bucket_size = seed, shuffle, bucket_batches * self._batch_size
        self._latest: dict[int, NDArray[np.int64]] = {}
        self.per_epoch = len(self._lengths) // self._batch_size

    def ids(self, step: int) -> list[int]:
        epoch, index = divmod(step, self.per_epoch)
        if epoch not in self._latest:
            self._latest = {epoch: self._batches(epoch)}
        return self._latest[epoch][index].tolist()

    def _batches(self, epoch: int) -> NDArray[np.int64]:
        generator = np.random.default_rng(derive_seed(self._seed, "buckets", epoch))
        used, order = self.per_epoch * self._batch_size, np.arange(len(self._lengths))
        if self._shuffle:  # cut before sorting, or it would always be short samples that are dropped
            order = generator.permutation(order)[:used]
        order = order[np.lexsort((-self._lengths[order], np.arange(len(order)) // self._bucket_size))]
        batches = order[:used].reshape(self.per_epoch, self._batch_size)
        return generator.permutation(batches) if self._shuffle else batches

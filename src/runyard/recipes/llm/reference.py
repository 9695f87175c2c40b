"""DPO's reference: the log-probabilities that the model gave each pair's answers as training began."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from runyard.data.chat.tokens import Sample

FILE = "reference.safetensors"


class Reference:
    """A pair is known by its tokens, so its scores hold in a fork or an evaluation with other data."""

    def __init__(self, saved: Path | None = None) -> None:
        self._scores: dict[int, Sequence[float]] = {}
        if saved is not None:
            arrays = load_file(saved)
            self._scores = dict(zip(arrays["keys"].tolist(), arrays["scores"].tolist(), strict=True))

    def __contains__(self, pair: Sample) -> bool:
        return _key(pair) in self._scores

    def add(self, pair: Sample, scores: Sequence[float]) -> None:
        self._scores.setdefault(_key(pair), scores)

    def of(self, pairs: Sequence[Sample]) -> NDArray[np.float32]:
        return np.array([self._scores[_key(pair)] for pair in pairs], np.float32)

    def save(self, folder: Path) -> None:
        keys = sorted(self._scores)
        scores = np.array([self._scores[key] for key in keys], np.float32)
        (folder / FILE).write_bytes(save({"keys": np.array(keys, np.uint64), "scores": scores}))


def _key(pair: Sample) -> int:
    content = b"|".join(array.tobytes() for tokens in pair for array in tokens)
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")

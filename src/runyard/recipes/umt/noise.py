"""The noise that denoising undoes. It acts on whole words, never on single pieces."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from runyard.recipes.umt.settings import Denoising
from runyard.recipes.umt.texts import BLANK


def add_noise(
    ids: Sequence[int], continuing: NDArray[np.bool_], noise: Denoising, generator: np.random.Generator
) -> list[int]:
    """Shuffles, drops and blanks the words of a sentence that has no start or end token."""
    words: list[list[int]] = []
    for place, number in enumerate(ids):
        if not place or not continuing[ids[place - 1]]:
            words.append([])
        words[-1].append(number)
    if noise.shuffle:
        keys = np.arange(len(words)) + generator.uniform(0, noise.shuffle, len(words))
        words = [words[place] for place in keys.argsort(kind="stable")]
    if noise.dropout:
        kept = generator.random(len(words)) >= noise.dropout
        words = [word for word, stays in zip(words, kept, strict=True) if stays]
        words = words or [[ids[int(generator.integers(len(ids)))]]]
    if noise.blank:
        blanked = generator.random(len(words)) < noise.blank
        words = [[BLANK] * len(word) if hidden else word for word, hidden in zip(words, blanked, strict=True)]
    return [number for word in words for number in word]

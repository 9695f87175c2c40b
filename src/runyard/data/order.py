"""Which sample comes when. Everything follows from a seed and a position, so there is no state to save."""

import hashlib
from collections.abc import Iterable
from typing import Any

_ROUNDS = 4
_WORD = 2**64 - 1


def derive_seed(*parts: int | str) -> int:
    """63 bits that depend on every part, and are the same in every process."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def shuffled_ids(positions: Iterable[int], size: int, seed: int) -> list[int]:
    """The samples at these positions of an endless stream that shuffles all `size` anew for each epoch."""
    return [_permute(position % size, size, derive_seed(seed, position // size)) for position in positions]


def scrambled(numbers: Any) -> Any:
    """For an array of whole numbers, others that look random, and are the same with any NumPy."""
    return _mix(_mix(numbers.astype("uint64") + 1))


def _permute(index: int, size: int, key: int) -> int:
    """A Feistel network, repeated until it lands below `size`: a shuffle that needs no table."""
    bits = max(6, (size - 1).bit_length())  # narrower halves shuffle unevenly
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    while True:
        high, low = index >> low_bits, index & low_mask
        for turn in range(_ROUNDS):
            high ^= _mix(key + (2 * turn << 40) + low) & high_mask
            low ^= _mix(key + (2 * turn + 1 << 40) + high) & low_mask
        if (index := high << low_bits | low) < size:
            return index


def _mix(value: int) -> int:
    value = value * 0x9E3779B97F4A7C15 & _WORD
    return ((value ^ value >> 32) * 0xBF58476D1CE4E5B9 & _WORD) >> 32

"""Packs token sequences as a tree, in which those that begin alike share nodes. Loads without torch.

Nodes are tokens, in depth-first order. A node's ancestors are exactly its context in each of its sequences.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

_BAND = 128  # short branches share a call of attention up to this many tokens


@dataclass(frozen=True)
class Band:
    """Consecutive nodes, whose attention is computed in one call."""

    size: int
    keys: Ids  # the first node's ancestors, and then the band's own nodes
    is_chain: bool  # whether the keys are one sequence, so that attention among them is plainly causal


@dataclass(frozen=True)
class Tree:
    tokens: Ids
    positions: Ids
    ends: Ids  # node i is node j's ancestor, or j itself, if i <= j < ends[i]
    paths: list[Ids]  # each sequence's nodes, in the order that the sequences were given
    bands: list[Band]


def common_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def pack(sequences: Sequence[Ids]) -> Tree:
    paths: dict[int, Ids] = {}
    branches: list[tuple[Ids, int]] = []  # each path that adds nodes, and how many it adds
    previous = path = np.empty(0, np.int64)
    size = 0
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tolist()):
        shared = common_length(previous, sequences[index])
        previous = sequences[index]
        added = len(previous) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, size + added)])
        size += added
        if added:
            branches.append((path, added))
    tokens, positions, ends = np.empty((3, size), np.int64)
    for index, path in paths.items():
        tokens[path], positions[path] = sequences[index], np.arange(len(path))
    for path, _ in branches:
        ends[path] = path[-1] + 1
    return Tree(tokens, positions, ends, [paths[index] for index in range(len(paths))], _bands(branches))


def _bands(branches: list[tuple[Ids, int]]) -> list[Band]:
    bands: list[Band] = []
    for path, added in branches:
        if bands and bands[-1].size + added <= _BAND:
            keys = np.concatenate([bands[-1].keys, path[-added:]])
            bands[-1] = Band(bands[-1].size + added, keys, is_chain=False)
        else:
            bands.append(Band(added, path, is_chain=True))
    return bands


def cut_into_passes(samples: Iterable[Sequence[Ids]], most_samples: int, most_tokens: int) -> list[int]:
    """How many of the samples, each of some sequences, go in each pass. One alone may exceed the tokens."""
    sizes: list[int] = []
    held: list[Ids] = []
    tokens = 0
    for sequences in samples:
        added = _new_tokens(sequences, held)
        if sizes and sizes[-1] < most_samples and tokens + added <= most_tokens:
            sizes[-1] += 1
            tokens += added
            held += sequences
        else:
            sizes.append(1)
            tokens, held = _new_tokens(sequences, []), list(sequences)
    return sizes


def _new_tokens(sequences: Sequence[Ids], held: list[Ids]) -> int:
    total = 0
    for index, sequence in enumerate(sequences):
        others = itertools.chain(held, sequences[:index])
        total += len(sequence) - max((common_length(sequence, other) for other in others), default=0)
    return total

"""Cross-lingual word vectors without a dictionary, from counts alone, so that no seed plays a part.

A word is described by the common words around it. Once some of those are matched between two languages,
descriptions can be compared, which matches more words, and so on: self-learning (Artetxe et al., 2018), here
on co-occurrences. It starts from the strings that both languages have.

V words, K context words, M matched pairs of them, D dimensions.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from runyard.recipes.umt.texts import SPECIAL_TOKENS, Integers, Sentences

Matrix = NDArray[np.float32]

_CONTEXTS = 1500
_WINDOW = 5
_NEIGHBOUR_WEIGHT = 0.6  # of the adjacent words, which tell a word's grammar where the window tells its topic
_ROUNDS = (200, 200, 300, 300, 500, 500, 700, 700, 1000, 1000, 1500)  # how many words each one matches
_DIMENSIONS = 150
_MOST_MATCHED = 6000
_TEMPERATURE = 0.04
_SPELLING_WEIGHT = 0.4
_NEAREST = 10


@dataclass(frozen=True)
class Words:
    """The tokens that occur in some text, commonest first."""

    ids: Integers
    strings: list[str]
    counts: Matrix

    @classmethod
    def counted(cls, tokens: Sequence[str], counts: Integers) -> Self:
        ids = np.argsort(-counts, kind="stable")
        ids = ids[(counts[ids] > 0) & (ids >= len(SPECIAL_TOKENS))]
        return cls(ids, [tokens[number] for number in ids], counts[ids].astype(np.float32))

    def first(self, count: int) -> "Words":
        return Words(self.ids[:count], self.strings[:count], self.counts[:count])


class Contexts:
    """How much more often than by chance each word has each common word next to it, and near it: (V, K)."""

    def __init__(self, words: Words, corpora: Sequence[Sentences], vocabulary_size: int) -> None:
        self.words = words
        ranks = np.full(vocabulary_size, -1)
        ranks[words.ids] = np.arange(len(words.ids))
        shape = (len(words.ids), min(len(words.ids), _CONTEXTS))
        adjacent = _co_occurrences(corpora, ranks, shape, range(1, 2))
        near = _co_occurrences(corpora, ranks, shape, range(2, _WINDOW + 1)) + adjacent
        self._adjacent, self._near = _positive_pmi(adjacent), _positive_pmi(near)

    def describe(self, columns: Integers, weights: Matrix, count: int | None = None) -> Matrix:
        """(V, 2M) for the first `count` words, over the context words in `columns`."""
        near, adjacent = (
            _standardize(part[:count, columns] * weights) for part in (self._near, self._adjacent)
        )
        return unit(np.hstack([near, _NEIGHBOUR_WEIGHT * adjacent]))


def joint_vectors(contexts: Contexts, dimensions: int) -> Matrix:
    """(V, D) from the languages' texts taken as one, which only their common strings tie together."""
    counts = contexts.words.counts[:_CONTEXTS]
    return _reduce([contexts.describe(np.arange(len(counts)), _weights(counts))], dimensions)[0]


def aligned_vectors(languages: Sequence[Contexts], dimensions: int) -> list[Matrix]:
    """(V, D) for each language, in one space. All are matched to the one that shares the most strings."""
    strings = [set(language.words.strings[:_CONTEXTS]) for language in languages]
    hub = languages[
        max(range(len(strings)), key=lambda at: sum(len(strings[at] & other) for other in strings))
    ]
    itself = {rank: rank for rank in range(min(len(hub.words.ids), _CONTEXTS))}
    matches = [itself if language is hub else _match_contexts(hub, language) for language in languages]
    common = sorted(set(itself).intersection(*matches)) or [0]
    weights = _weights(hub.words.counts[common])
    described = [
        language.describe(np.array([match.get(rank, 0) for rank in common]), weights)
        for language, match in zip(languages, matches, strict=True)
    ]
    vectors = _reduce(described, dimensions)
    center = vectors[languages.index(hub)]
    for language, own in zip(languages, vectors, strict=True):
        if language is not hub:  # moves each word towards its translations, which spelling helped to find
            plan = _transport(language.words, own, hub.words, center)
            pull = (plan / plan.sum(1, keepdims=True)) @ center[: plan.shape[1]]
            own[: len(plan)] = unit(own[: len(plan)] + pull)
    return vectors


def translations(source: Words, source_vectors: Matrix, target: Words, target_vectors: Matrix) -> Integers:
    """The id of each source word's best translation. Rare words stay as they are, or take the nearest."""
    source_vectors, target_vectors = unit(source_vectors), unit(target_vectors)
    ranks = _transport(source, source_vectors, target, target_vectors).argmax(1).tolist()
    same = {string: rank for rank, string in enumerate(target.strings)}
    for start in range(len(ranks), len(source.ids), _MOST_MATCHED):
        block = slice(start, start + _MOST_MATCHED)
        nearest = (source_vectors[block] @ target_vectors[:_MOST_MATCHED].T).argmax(1)
        ranks += map(same.get, source.strings[block], nearest)
    return target.ids[ranks]


def unit(rows: Matrix) -> Matrix:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)


def _match_contexts(first: Contexts, second: Contexts) -> dict[int, int]:
    """Pairs of ranks, of common words that are each other's best translation."""
    ranks = {string: rank for rank, string in enumerate(second.words.strings[:_CONTEXTS])}
    pairs = {at: ranks[word] for at, word in enumerate(first.words.strings[:_CONTEXTS]) if word in ranks}
    if len(pairs) < _NEAREST:  # as with different scripts: all there is to go by is how common a word is
        pairs = {rank: rank for rank in range(min(_NEAREST, len(first.words.ids), len(ranks)))} | pairs
    for count in _ROUNDS:
        left, right = np.array(list(pairs.items())).T
        weights = _weights(np.minimum(first.words.counts[left], second.words.counts[right]))
        described = [first.describe(left, weights, count), second.describe(right, weights, count)]
        ours, theirs = _reduce(described, _DIMENSIONS)
        plan = _transport(first.words.first(count), ours, second.words.first(count), theirs)
        forth, back = plan.argmax(1), plan.argmax(0)
        pairs = {rank: int(other) for rank, other in enumerate(forth) if back[other] == rank}
    return pairs


def _transport(source: Words, source_vectors: Matrix, target: Words, target_vectors: Matrix) -> Matrix:
    """How often each source word stands for each target word, if both keep their frequencies (Sinkhorn)."""
    source, target = source.first(_MOST_MATCHED), target.first(_MOST_MATCHED)
    scores = source_vectors[:_MOST_MATCHED] @ target_vectors[:_MOST_MATCHED].T
    scores += _SPELLING_WEIGHT * _spelling_likeness(source.strings, target.strings)
    scores -= scores.max(1, keepdims=True)
    scores -= scores.max(0)  # so that every row and column has a term that does not underflow
    plan = np.exp(np.maximum(scores / _TEMPERATURE, -40), out=scores)
    supply, demand = source.counts / source.counts.sum(), target.counts / target.counts.sum()
    rows = np.ones_like(supply)
    for _ in range(20):
        columns = demand / (rows @ plan)
        rows = supply / (plan @ columns)
    return plan * rows[:, None] * columns


def _spelling_likeness(first: Sequence[str], second: Sequence[str]) -> Matrix:
    """From 0 to 1, by the letter pairs and triples that two words share. A chance overlap counts as 0."""
    ours, theirs = ([_letter_groups(word) for word in words] for words in (first, second))
    holders = defaultdict(list)
    for column, groups in enumerate(theirs):
        for group in groups:
            holders[group].append(column)
    columns = {group: np.array(found) for group, found in holders.items()}
    sizes = np.array([len(groups) for groups in theirs], np.float32)
    likeness = np.zeros((len(first), len(second)), np.float32)
    for row, groups in zip(likeness, ours, strict=True):
        for group in groups & columns.keys():
            row[columns[group]] += 2
        row /= len(groups) + sizes
    return np.maximum(likeness - 0.3, 0) / 0.7


def _letter_groups(word: str) -> set[str]:
    letters = (letter for letter in unicodedata.normalize("NFD", word) if not unicodedata.combining(letter))
    text = f"<{''.join(letters).lower()}>"
    return {text[start : start + size] for size in (2, 3) for start in range(len(text) - size + 1)}


def _co_occurrences(
    corpora: Sequence[Sentences], ranks: Integers, shape: tuple[int, int], distances: range
) -> Matrix:
    counts = np.zeros(shape[0] * shape[1], np.uint32)
    for chunk in (chunk for corpus in corpora for chunk in corpus.chunks()):
        words, lines = ranks[chunk.ids], np.repeat(np.arange(len(chunk)), chunk.lengths)
        for distance in distances:
            before, after = words[:-distance], words[distance:]
            together = (lines[:-distance] == lines[distance:]) & (before >= 0) & (after >= 0)
            for word, context in ((before, after), (after, before)):
                kept = together & (context < shape[1])
                np.add.at(counts, word[kept] * shape[1] + context[kept], np.uint32(1))
    return counts.reshape(shape).astype(np.float32)


def _positive_pmi(counts: Matrix) -> Matrix:
    """With the contexts' frequencies smoothed, as by Levy et al. (2015). Overwrites `counts`."""
    chance = (counts.sum(0) + 1) ** 0.75
    counts /= np.maximum(counts.sum(1, keepdims=True), 1)
    counts /= chance / chance.sum()
    return np.log(np.maximum(counts, 1, out=counts), out=counts)


def _weights(counts: Matrix) -> Matrix:
    """A commoner context is measured better, and more surely matched."""
    return counts**0.2


def _standardize(rows: Matrix) -> Matrix:
    rows = unit(rows)
    return unit(rows - rows.mean(0))


def _reduce(described: Sequence[Matrix], dimensions: int) -> list[Matrix]:
    """Onto the main directions of the common words of all languages."""
    common = np.vstack([rows[:_CONTEXTS] for rows in described])
    # Subspace iteration, since a whole decomposition would take most of the time.
    basis = np.random.default_rng(0).standard_normal((common.shape[1], dimensions), np.float32)
    for _ in range(4):
        basis = np.linalg.qr(common.T @ (common @ basis))[0]
    return [unit(rows @ basis) for rows in described]

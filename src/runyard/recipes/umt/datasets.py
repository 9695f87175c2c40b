"""The sentences that each objective trains on and each route is evaluated on, checked and filtered."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.units import count
from runyard.data.order import derive_seed, scrambled
from runyard.data.token_cache import Corpus
from runyard.recipes.umt.consistency import named
from runyard.recipes.umt.directions import Side, has_validation_files
from runyard.recipes.umt.settings import TranslationData
from runyard.recipes.umt.texts import Integers, Sentences, Text, is_binarized, is_in_pieces
from runyard.recipes.umt.vocabulary import Vocabulary

_MOST_HELD_BACK = 1000
_BLOCK = 200  # lines whose lengths are compared at a time


@dataclass(frozen=True)
class DataSet:
    """Monolingual with one text; parallel with two."""

    texts: tuple[Text, ...]
    encoded: tuple[Sentences, ...]
    lines: Integers  # those that are used

    def __len__(self) -> int:
        return len(self.lines)

    def sources(self, ids: Iterable[int]) -> list[list[int]]:
        return [self.encoded[0][self.lines[index]] for index in ids]

    def targets(self, ids: Iterable[int]) -> list[list[int]]:
        return [self.encoded[-1][self.lines[index]] for index in ids]

    def lengths(self) -> Integers:
        return np.sum([sentences.lengths[self.lines] for sentences in self.encoded], 0)

    def by_length(self) -> "DataSet":
        return replace(self, lines=self.lines[self.lengths().argsort(kind="stable")])


class Batches:
    """Each epoch is shuffled, sorted by length and cut into near-equal batches, which are shuffled too."""

    def __init__(self, lengths: Integers, batch_size: int, seed: int, *, group_by_length: bool) -> None:
        self._lengths, self._seed, self._group_by_length = lengths, seed, group_by_length
        self._per_epoch = math.ceil(len(lengths) / batch_size)
        self._latest: dict[int, list[Integers]] = {}

    def ids(self, step: int) -> list[int]:
        epoch, index = divmod(step, self._per_epoch)
        if epoch not in self._latest:
            generator = np.random.default_rng(derive_seed(self._seed, epoch))
            order = generator.permutation(len(self._lengths))
            if self._group_by_length:
                order = order[self._lengths[order].argsort(kind="stable")]
            batches = np.array_split(order, self._per_epoch)
            self._latest = {epoch: [batches[place] for place in generator.permutation(self._per_epoch)]}
        return self._latest[epoch][index].tolist()


def tokenizer_kind(data: TranslationData, corpora: Sequence[Corpus]) -> str:
    """What `data.tokenizer=auto` comes to for this training data."""
    if data.tokenizer != "auto":
        return data.tokenizer
    split, raw = (
        [corpus for corpus in corpora if is_in_pieces(corpus) == wanted] for wanted in (True, False)
    )
    if split and raw:
        raise UserError(
            f"{split[0].name} is split into pieces already, but {raw[0].name} seems not to be. "
            "If it is, set data.tokenizer=pieces."
        )
    return "pieces" if split else "bpe"


def check_readable(corpus: Corpus, data: TranslationData, kind: str) -> None:
    if is_binarized(corpus) and (kind != "pieces" or data.lowercase):
        raise UserError(
            f"{corpus.key}: {corpus.name} is binarized, so it needs data.tokenizer=pieces and "
            "data.lowercase=false, with training text that is split alike. Or give the raw text."
        )


def make_set(
    sides: Sequence[Side], texts: Sequence[Text], vocabulary: Vocabulary, data: TranslationData, split: str
) -> DataSet:
    """A line that is blank or too long on either side is left out on both."""
    size = _check_lined_up(texts, data) if len(texts) == 2 else len(texts[0].sentences)
    encoded = tuple(vocabulary.encode_text(text) for text in texts)
    lengths = np.array([sentences.lengths[:size] for sentences in encoded])
    names, filled = " and ".join(text.corpus.name for text in texts), lengths.min(0) > 0
    if not filled.any():
        raise UserError(f"{texts[0].corpus.key}: there are no sentences in {names}.")
    lines: Integers = np.flatnonzero(
        filled if split == "test" else filled & (lengths.max(0) <= data.max_length)
    )
    limit = f"{named('data.max_length')}, {data.max_length}"
    if not len(lines):
        raise UserError(f"{texts[0].corpus.key}: every sentence of {names} is longer than {limit}.")
    if (too_long := 1 - len(lines) / filled.sum()) > 0.05:
        notice(
            f"warning: left out {too_long:.0%} of the sentences of {names}, which are longer than {limit}."
        )
    if not sides[0].key.endswith((".valid", ".test")):  # training data, or the part of it that is held back
        section = sides[0].key.split(".")[1]
        lines = lines[: getattr(data, "max_mono" if section == "train" else f"max_{section}")]
        if section != "back" and not has_validation_files(data) and data.valid_fraction:
            lines = _held_back(lines, data, names)[split == "valid"]
    return DataSet(tuple(texts), encoded, lines)


def _held_back(lines: Integers, data: TranslationData, names: str) -> tuple[Integers, Integers]:
    kept = len(lines) - min(_MOST_HELD_BACK, math.ceil(len(lines) * data.valid_fraction))
    if not kept:
        raise UserError(
            f"there are too few sentences in {names} to hold some back for validation; add more, or "
            "give data.valid."
        )
    if data.valid_from == "end":
        return lines[:kept], lines[kept:]
    # By its number, so that a line is held back from every set that reads its file or a translation of it.
    lines = lines[scrambled(lines).argsort(kind="stable")]
    return np.sort(lines[:kept]), np.sort(lines[kept:])


def _check_lined_up(texts: Sequence[Text], data: TranslationData) -> int:
    """Returns the number of pairs. Blank lines at the end of one file do not count."""
    first, second = (text.sentences.lengths for text in texts)
    key, (name, other), size = (
        texts[0].corpus.key,
        (text.corpus.name for text in texts),
        min(len(first), len(second)),
    )
    if first[size:].any() or second[size:].any():
        raise UserError(
            f"{key}: {name} has {len(first):,} lines and {other} has {len(second):,}, so they do not line up."
        )
    first, second = first[:size], second[:size]
    if len(lone := np.flatnonzero((first == 0) != (second == 0))):
        notice(
            f"warning: {key}: left out {count(len(lone), 'line')} that only one of {name} and {other} has "
            f"text on, from line {lone[0] + 1}."
        )
    if data.check_alignment and (line := _first_unrelated_line(first, second)) is not None:
        raise UserError(
            f"{key}: {name} and {other} do not line up: from about line {line:,}, the lengths of their "
            "sentences are unrelated. If they do, set data.check_alignment=false."
        )
    return size


def _first_unrelated_line(first: Integers, second: Integers) -> int | None:
    """A long sentence has a long translation. A lost line ends that, even where the counts agree."""
    blocks = max(1, len(first) // _BLOCK)
    unrelated, start = [], 1
    for ours, theirs in zip(np.array_split(first, blocks), np.array_split(second, blocks), strict=True):
        can_tell = len(ours) >= _BLOCK / 4 and min(ours.std(), theirs.std()) >= 2
        if can_tell and np.corrcoef(ours, theirs)[0, 1] < 0.3:
            unrelated.append(start)
        start += len(ours)
    return unrelated[0] if len(unrelated) > blocks / 20 else None

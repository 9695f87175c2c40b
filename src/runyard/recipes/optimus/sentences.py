"""Sentences, tokenized once for the encoder and for the decoder, in a memory-mapped cache."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runyard.base.console import notice_once
from runyard.base.errors import UserError
from runyard.data import tokenizers
from runyard.data.token_cache import Corpus, cache_entry
from runyard.recipes.optimus.config import SentenceData
from runyard.recipes.optimus.lines import is_too_long, read_lines
from runyard.recipes.optimus.stacks import Stacks

_SIDES = ("encoder", "decoder")
_LINES_AT_A_TIME = 4096
_TOKENIZER_SAMPLE_BYTES = 64 * 2**20

Padded = tuple[NDArray[np.int64], NDArray[np.bool_]]
"""Tokens, (B, T), and where they are present rather than padding."""


def pad(rows: Sequence[Sequence[int] | tokenizers.Ids]) -> Padded:
    lengths = np.array([len(row) for row in rows])
    present = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(present.shape, np.int64)
    tokens[present] = np.concatenate(rows)
    return tokens, present


@dataclass(frozen=True)
class TokenRows:
    """Rows of different lengths, stored end to end."""

    tokens: tokenizers.Ids
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def lengths(self) -> NDArray[np.int64]:
        return self.ends - self.starts

    def padded(self, ids: Iterable[int]) -> Padded:
        return pad([self.tokens[self.starts[index] : self.ends[index]] for index in ids])


@dataclass(frozen=True)
class Sentences:
    encoder: TokenRows
    decoder: TokenRows

    def __len__(self) -> int:
        return len(self.encoder.starts)

    def part(self, chosen: NDArray[np.bool_]) -> "Sentences":
        sides = (self.encoder, self.decoder)
        return Sentences(*(TokenRows(side.tokens, side.starts[chosen], side.ends[chosen]) for side in sides))


def fit_byte_pairs(corpus: Corpus, data: SentenceData) -> tokenizers.Tokenizer:
    """Trained on the usable lines, each after a space, as they will be encoded."""

    def fit(draft: Path) -> None:
        lines = itertools.islice(
            read_lines(corpus.files, data), 0, None, 1 + corpus.size() // _TOKENIZER_SAMPLE_BYTES
        )
        texts = (f" {text}\n" for text in lines if text and not is_too_long(text, data.max_words))
        tokenizers.BytePairs.fit(texts, data.vocab_size).save(draft)

    method = f"sentence bpe {data.vocab_size} {data.max_words} {data.labelled}"
    return tokenizers.load(cache_entry("tokenizers", corpus, method, fit) / tokenizers.FILE)


def read_sentences(corpus: Corpus, data: SentenceData, stacks: Stacks) -> Sentences:
    """Empty and over-long lines are dropped, and reported."""
    digests = [vocabulary.digest() for vocabulary in stacks.vocabularies]
    method = f"{digests} {data.max_words} {data.labelled} {stacks.max_tokens}"
    entry = cache_entry("sentences", corpus, method, lambda draft: _write(draft, corpus, data, stacks))
    tally = json.loads((entry / "tally.json").read_bytes())
    reasons = {
        "empty": "empty",
        "words": f"with more than {data.max_words} words (data.max_words)",
        "tokens": f"with more than the model's {stacks.max_tokens} tokens",
    }
    dropped = ", ".join(f"{tally[key]:,} {reason}" for key, reason in reasons.items() if tally[key])
    if not tally["kept"]:
        raise UserError(
            f"{corpus.key}: {corpus.name} has no usable line{f': {dropped}' if dropped else ''}. "
            "It should hold one sentence a line."
        )
    if dropped:
        notice_once(
            f"{corpus.key}: kept {tally['kept']:,} of {sum(tally.values()):,} lines; dropped {dropped}."
        )
    return Sentences(*(_read_rows(entry, side) for side in _SIDES))


def _write(draft: Path, corpus: Corpus, data: SentenceData, stacks: Stacks) -> None:
    tally = dict.fromkeys(("kept", "empty", "words", "tokens"), 0)
    texts = _usable(read_lines(corpus.files, data), data, tally)
    while chunk := list(itertools.islice(texts, _LINES_AT_A_TIME)):
        pairs = zip(*(vocabulary.encode(chunk) for vocabulary in stacks.vocabularies), strict=True)
        kept = [pair for pair in pairs if max(map(len, pair)) <= stacks.max_tokens]
        tally["kept"] += len(kept)
        tally["tokens"] += len(chunk) - len(kept)
        for index, side in enumerate(_SIDES):
            _append(draft / f"{side}.tokens", [token for pair in kept for token in pair[index]])
            _append(draft / f"{side}.lengths", [len(pair[index]) for pair in kept])
    (draft / "tally.json").write_text(json.dumps(tally))


def _usable(lines: Iterable[str], data: SentenceData, tally: dict[str, int]) -> Iterator[str]:
    for text in lines:
        if not text:
            tally["empty"] += 1
        elif is_too_long(text, data.max_words):
            tally["words"] += 1
        else:
            yield text


def _append(path: Path, numbers: list[int]) -> None:
    with path.open("ab") as file:
        file.write(np.array(numbers, "<i4").data)


def _read_rows(entry: Path, side: str) -> TokenRows:
    lengths = np.fromfile(entry / f"{side}.lengths", "<i4")
    tokens = np.asarray(np.memmap(entry / f"{side}.tokens", "<i4", mode="r"))
    ends = lengths.cumsum(dtype=np.int64)
    return TokenRows(tokens, ends - lengths, ends)

"""Text is tokenized once, streamed, into a memory-mapped cache keyed by content and tokenizer."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.units import count, format_size
from runyard.data import tokenizers
from runyard.data.cache import cached_folder, readers_in_cache
from runyard.data.files import fingerprint
from runyard.data.formats import DOCUMENT_FORMATS, format_of
from runyard.data.splits import Settings, files_of_split
from runyard.data.text import documents_in
from runyard.data.tokenizers import Ids, Tokenizer

_LAYOUT = 1  # part of every key; raise it when the same text would give other entries
_BPE_SAMPLE_BYTES = 64 * 2**20
_NOTICEABLE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Corpus:
    """The files of one setting, such as `data.train`."""

    key: str
    files: list[Path]
    encoding: str
    fingerprint: str
    field: str = "text"  # of a table

    @classmethod
    def find(cls, key: str, patterns: list[str], encoding: str = "utf-8", field: str = "text") -> Self:
        return cls.of_split(key, {key: patterns}, encoding, field)

    @classmethod
    def of_split(cls, key: str, settings: Settings, encoding: str = "utf-8", field: str = "text") -> Self:
        """Without the files that belong to another of the settings."""
        files = files_of_split(key, settings)
        return cls(key, files, encoding, fingerprint(files), field)

    @property
    def name(self) -> str:
        others = len(self.files) - 1
        return f"{self.files[0]} and {count(others, 'other file')}" if others else str(self.files[0])

    def recorded_fingerprint(self, tables: tuple[str, ...] = ("csv", "tsv")) -> str:
        """Marks those formats as read by rows, so that a run that took them as plain text is not resumed."""
        has_rows = any(format_of(file) in tables for file in self.files)
        return f"{self.fingerprint}:rows" if has_rows else self.fingerprint

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def documents(self) -> Iterator[Iterator[str]]:
        return (text for file in self.files for text in documents_in(file, self.field, self.encoding))

    def texts(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.documents())


def fit_characters(corpus: Corpus) -> Tokenizer:
    entry = cache_entry(
        "tokenizers", corpus, "chars", lambda draft: tokenizers.Characters.fit(corpus.texts()).save(draft)
    )
    return tokenizers.load(entry / tokenizers.FILE)


def fit_byte_pairs(corpus: Corpus, size: int) -> Tokenizer:
    def fit(draft: Path) -> None:
        # The trainer holds every distinct word, so a large corpus is sampled evenly.
        sample = itertools.islice(corpus.texts(), 0, None, 1 + corpus.size() // _BPE_SAMPLE_BYTES)
        tokenizers.BytePairs.fit(sample, size).save(draft)

    return tokenizers.load(cache_entry("tokenizers", corpus, f"bpe {size}", fit) / tokenizers.FILE)


def tokenize(corpus: Corpus, tokenizer: Tokenizer) -> Ids:
    """All of the corpus as one read-only array, mapped from the disk."""
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")

    def write(draft: Path) -> None:
        if (size := corpus.size()) > _NOTICEABLE_BYTES:
            notice(f"Tokenizing {corpus.key} ({format_size(size)}); later runs will reuse the result.")
        unknown = 0
        with (draft / "ids").open("wb") as file:
            for ids in _encode(corpus, tokenizer):
                file.write(ids.astype(dtype).data)
                if tokenizer.unknown is not None:
                    unknown += int(np.count_nonzero(ids == tokenizer.unknown))
        (draft / "unknown").write_text(str(unknown))

    entry = cache_entry("tokens", corpus, tokenizer.digest(), write)
    if unknown := int((entry / "unknown").read_text()):
        notice(
            f"warning: {corpus.key} has {count(unknown, 'character')} that the tokenizer lacks, "
            "read as one 'unknown' token. Models trained with data.tokenizer=bytes or bpe take any text."
        )
    if not (entry / "ids").stat().st_size:
        raise UserError(f"{corpus.key}: {corpus.name} is empty.")
    return np.memmap(entry / "ids", dtype, mode="r")


def _encode(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[Ids]:
    for index, document in enumerate(corpus.documents()):
        if index and tokenizer.separator is not None:
            yield np.array([tokenizer.separator])
        yield from tokenizer.encode_stream(document)


def cache_entry(shelf: str, corpus: Corpus, method: str, fill: Callable[[Path], None]) -> Path:
    """The cache's folder for this work on the corpus, filled if need be."""
    key = f"{_LAYOUT} {corpus.fingerprint} {corpus.encoding} {method}"
    for index, file in enumerate(corpus.files):
        if format_of(file) in DOCUMENT_FORMATS:  # the same bytes under another name would be plain text
            key += f" {index} {format_of(file)} {corpus.field}"

    def fill_and_check(draft: Path) -> None:
        fill(draft)
        if fingerprint(corpus.files) != corpus.fingerprint:
            raise UserError(f"{corpus.key}: {corpus.name} changed while it was being read; try again.")

    return cached_folder(shelf, key, fill_and_check, corpus.key, readers_in_cache(corpus.files))

"""Turns text, documents and token files into one token file, and describes them."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runyard.base.errors import UserError
from runyard.base.files import temporary_name
from runyard.data import tokenizers
from runyard.data.files import find_files
from runyard.data.formats import TOKEN_FORMATS, format_of, open_tokens
from runyard.data.formats.ids import Ids, pieces
from runyard.data.formats.writing import KEEP_DOCUMENTS, output_format, write_tokens
from runyard.data.text import documents_in

_MOST_IDS_HELD = 1 << 26  # a longer text becomes several documents
_SHOWN_IDS, _SHOWN_CHARACTERS = 12, 60


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read the sources."""

    tokenizer_name: str = "gpt2"
    field: str = "text"
    encoding: str = "utf-8"
    dtype: str | None = None
    separates: bool = True

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise UserError(f"'{self.encoding}' is not an encoding such as utf-8 or cp1252.") from None

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        name = self.tokenizer_name
        if name in ("bytes", "gpt2"):
            return tokenizers.Bytes() if name == "bytes" else tokenizers.gpt2()
        if name in ("chars", "bpe"):
            raise UserError(
                f"the tokenizer '{name}' is trained by a run on its data; give the {tokenizers.FILE} of "
                "that run's checkpoint."
            )
        if Path(name).is_file():
            return tokenizers.load(Path(name))
        if (found := tokenizers.pretrained(name)) is None:
            raise UserError(f"{name} has no tokenizer.")
        return found

    def texts(self, path: Path) -> Iterable[Iterable[str]]:
        return documents_in(path, self.field, self.encoding)


def source_files(patterns: Sequence[str]) -> list[Path]:
    return find_files("SOURCE", patterns)


def convert(files: Sequence[Path], target: Path, reading: Reading) -> int:
    """Write the files' tokens to `target`, and return how many there were."""
    keeps_documents = output_format(target) in KEEP_DOCUMENTS

    def documents() -> Iterator[Ids]:
        is_first = True
        for file in files:
            for stream in _streams(file, reading):
                if (start := next(stream, None)) is None:
                    continue
                separator = None if is_first or format_of(file) in TOKEN_FORMATS else _separator(reading)
                stream = itertools.chain(
                    [] if separator is None else [np.array([separator])], [start], stream
                )
                yield from _joined(stream) if keeps_documents else stream
                is_first = False
        if is_first:
            raise UserError(f"there are no tokens to write to {target}: the sources are empty.")

    return write_tokens(target, documents())


def export_dataset(files: Sequence[Path], folder: Path, reading: Reading) -> Path:
    """main_gpt2.py's `--export_dataset`: all of the tokens as one record, in a file named after `folder`."""
    target = folder / f"{folder.absolute().name}.tfrecords"
    joined = temporary_name(target).with_suffix(".tok32")  # the tokens may not fit in memory
    try:
        convert(files, joined, reading)
        write_tokens(target, [open_tokens(joined).tokens])
    finally:
        joined.unlink(missing_ok=True)
    return target


def describe(path: Path, reading: Reading, vocabulary_size: int | None = None) -> dict[str, Any]:
    """Facts about a file. All of it is read, so any damage is found."""
    facts: dict[str, Any] = {"path": str(path), "format": format_of(path), "bytes": path.stat().st_size}
    if facts["format"] in TOKEN_FORMATS:
        file = open_tokens(path, reading.dtype)
        if vocabulary_size is not None:
            file.check_vocabulary(vocabulary_size)
        extremes = [int(extreme) for piece in pieces(file.tokens) for extreme in (piece.min(), piece.max())]
        return facts | {
            "documents": len(file.ends),
            "tokens": len(file.tokens),
            "smallest_id": min(extremes, default=None),
            "largest_id": max(extremes, default=None),
            "start": file.tokens[:_SHOWN_IDS].tolist(),
        }
    documents, characters, start = 0, 0, ""
    for document in reading.texts(path):
        documents += 1
        for text in document:
            characters += len(text)
            start = start or text[:_SHOWN_CHARACTERS]
    return facts | {"documents": documents, "characters": characters, "start": start}


def _streams(path: Path, reading: Reading) -> Iterator[Iterator[Ids]]:
    """Each document's ids, in pieces that are not empty."""
    if format_of(path) in TOKEN_FORMATS:
        return (filter(len, [ids]) for ids in open_tokens(path, reading.dtype).documents())
    return (filter(len, reading.tokenizer.encode_stream(texts)) for texts in reading.texts(path))


def _separator(reading: Reading) -> int | None:
    return reading.tokenizer.separator if reading.separates else None


def _joined(stream: Iterator[Ids]) -> Iterator[Ids]:
    held: list[Ids] = []
    size = 0
    for ids in stream:
        if held and size + len(ids) > _MOST_IDS_HELD:
            yield _concatenated(held)
            held, size = [], 0
        held.append(ids)
        size += len(ids)
    yield _concatenated(held)


def _concatenated(held: list[Ids]) -> Ids:
    return held[0] if len(held) == 1 else np.concatenate(held, dtype=np.int32)  # one may be a mapped file

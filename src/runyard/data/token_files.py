"""The token files of one setting as one array."""

from pathlib import Path

import numpy as np

from runyard.base.errors import UserError
from runyard.data.formats import TOKEN_FORMATS, format_of, open_tokens
from runyard.data.formats.ids import INT32, UINT16, Ids, pieces
from runyard.data.token_cache import Corpus, cache_entry


def holds_tokens(corpus: Corpus) -> bool:
    """Whether the files are token files. Text among them is refused."""
    examples = {format_of(file) in TOKEN_FORMATS: file for file in corpus.files}
    if len(examples) > 1:
        raise UserError(
            f"{corpus.key} has both tokens ({examples[True]}) and text ({examples[False]}). "
            "Name one kind with a glob, or join them with `runyard data convert`."
        )
    return True in examples


def read_tokens(corpus: Corpus, vocab_size: int, stored_as: str | None = None) -> Ids:
    """Checked against the vocabulary, and mapped. Several files are first joined in the cache."""
    if len(corpus.files) == 1:
        return _checked(corpus.files[0], vocab_size, stored_as)
    dtype = UINT16 if vocab_size <= 2**16 else INT32

    def join(draft: Path) -> None:
        with (draft / "ids").open("wb") as joined:
            for file in corpus.files:
                for piece in pieces(_checked(file, vocab_size, stored_as)):
                    joined.write(piece.astype(dtype).data)

    formats = [format_of(file) for file in corpus.files]
    ids = cache_entry("tokens", corpus, f"joined {vocab_size} {formats} {stored_as}", join) / "ids"
    return np.memmap(ids, dtype, mode="r") if ids.stat().st_size else np.empty(0, dtype)


def _checked(path: Path, vocab_size: int, stored_as: str | None) -> Ids:
    file = open_tokens(path, stored_as)
    file.check_vocabulary(vocab_size)
    return file.tokens

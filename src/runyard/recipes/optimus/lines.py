"""Reads files of one sentence a line."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.text import split_lines
from runyard.data.text import read_text
from runyard.recipes.optimus.config import SentenceData

_INVISIBLE = "\N{ZERO WIDTH NO-BREAK SPACE}"  # the byte-order mark, which joining files leaves inside one


def tidy(sentence: str) -> str:
    """With single spaces between its words, and none around them."""
    return " ".join(sentence.replace(_INVISIBLE, "").split())


def read_lines(files: Iterable[Path], data: SentenceData) -> Iterator[str]:
    """Every line, tidied, the empty ones too."""
    for file in files:
        for number, text in enumerate(split_lines(read_text(file, data.encoding)), start=1):
            if data.labelled and tidy(text):
                _, tab, text = text.partition("\t")
                if not tab:
                    raise UserError(f"{file}:{number}: data.labelled is on, but no tab follows a label here.")
            yield tidy(text)


def is_too_long(sentence: str, max_words: int | None) -> bool:
    return max_words is not None and sentence.count(" ") >= max_words

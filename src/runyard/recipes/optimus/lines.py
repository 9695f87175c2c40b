"""Reads files of one sentence a line, or a row."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.text import split_lines
from runyard.data.formats import DOCUMENT_FORMATS, format_of, read_documents
from runyard.data.text import read_text
from runyard.recipes.optimus.config import SentenceData

_INVISIBLE = "\N{ZERO WIDTH NO-BREAK SPACE}"  # the byte-order mark, which joining files leaves inside one


def tidy(sentence: str) -> str:
    """With single spaces between its words, and none around them."""
    return " ".join(sentence.replace(_INVISIBLE, "").split())


def read_lines(files: Iterable[Path], data: SentenceData) -> Iterator[str]:
    """Every line, tidied, the empty ones too."""
    for file in files:
        if format_of(file) in DOCUMENT_FORMATS and not data.labelled:
            yield from map(tidy, read_documents(file, data.field, data.encoding))
            continue
        for number, text in enumerate(split_lines(read_text(file, data.encoding)), start=1):
            if data.labelled and tidy(text):
                _, tab, text = text.partition("\t")
                if not tab:
                    raise UserError(f"{file}:{number}: data.labelled is on, but no tab follows a label here.")
            yield tidy(text)


def is_too_long(sentence: str, max_words: int | None) -> bool:
    return max_words is not None and sentence.count(" ") >= max_words

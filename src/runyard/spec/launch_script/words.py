"""The values of a script: words that are known, and those that only running it would tell."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    text: str
    line: int | None = None  # where it was written; None if it came from outside the script


@dataclass(frozen=True)
class Unknown:
    line: int
    reason: str


class CannotFollow(Exception):
    def __init__(self, unknown: Unknown) -> None:
        self.unknown = unknown


Field = Word | Unknown


def known(field: Field) -> Word:
    if isinstance(field, Unknown):
        raise CannotFollow(field)
    return field


def text_of(field: Field) -> str:
    """The text, for telling what kind of word this is. An unknown one is of no kind."""
    return field.text if isinstance(field, Word) else ""

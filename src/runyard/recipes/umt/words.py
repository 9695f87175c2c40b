"""Splits a sentence into words and punctuation, and joins them again. Close to Moses' rules."""

import functools
import unicodedata
from collections.abc import Sequence

import regex

CONTINUES = "@@"
"""Ends a piece that is not the last of its word."""

_ELIDING = ("fr", "it", "ca")  # l' homme, where English has man 's
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_LETTER = rf"[\w--{_UNSPACED}]"
_STRAIGHT = str.maketrans({"’": "'", "\u00ad": None, "\u200b": None, "\ufeff": None})
_OPENING = frozenset("([{¿¡„$£#")
_CLOSING = frozenset(")]}”.,…")
_SPACED_IN_FRENCH = frozenset("?!:;%»")
_IS_UNSPACED = regex.compile(rf"{_UNSPACED}|[\u3000-\u303f\uff00-\uffef]")


def split_words(sentence: str, language: str) -> list[str]:
    return _word_pattern(language).findall(unicodedata.normalize("NFC", sentence).translate(_STRAIGHT))


@functools.cache
def _word_pattern(language: str) -> "regex.Pattern[str]":
    word = rf"{_LETTER}+(?:-{_LETTER}+)*"
    if language == "en":
        word = rf"(?:(?<=\w)')?{word}"
    elif language in _ELIDING:
        word = rf"{word}(?:'(?=\w))?"
    else:
        word = rf"{word}(?:'{word})*"
    return regex.compile(rf"\d+(?:[.,:]\d+)+|{word}|\.\.+|\S", regex.VERSION1)


def join_words(words: Sequence[str], language: str) -> str:
    """Ordinary text, with punctuation against the word that it belongs to."""
    closing = _CLOSING if language == "fr" else _CLOSING | _SPACED_IN_FRENCH
    opening = _OPENING if language == "fr" else _OPENING | {"«"}
    closing, opening = (closing | {"“"}, opening) if language == "de" else (closing, opening | {"“"})
    text, joins_next, in_quotes = "", True, False
    for word in words:
        in_quotes ^= word == '"'
        is_unspaced = _IS_UNSPACED.fullmatch(word) is not None
        joins_last = (
            word in closing
            or word.startswith("..")
            or (word == '"' and not in_quotes)
            or (language == "en" and word.startswith("'"))
            or (is_unspaced and _IS_UNSPACED.fullmatch(text[-1:]) is not None)
        )
        text += word if joins_next or joins_last else f" {word}"
        is_elided = language in _ELIDING and len(word) > 1 and word.endswith("'")
        joins_next = word in opening or is_elided or (word == '"' and in_quotes)
    return text


def join_pieces(pieces: Sequence[str]) -> list[str]:
    """The words that `un@@ happy` and the like spell."""
    return " ".join(pieces).replace(f"{CONTINUES} ", "").removesuffix(CONTINUES).split()

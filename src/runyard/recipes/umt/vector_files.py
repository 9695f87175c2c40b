"""Word vectors from a file: fastText's and word2vec's `.vec` text, or MUSE's `.pth`."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runyard.base.errors import UserError
from runyard.base.text import split_lines
from runyard.data.text import read_text
from runyard.data.torch_files import load_restricted
from runyard.recipes.umt.alignment import Matrix
from runyard.recipes.umt.consistency import named
from runyard.recipes.umt.texts import DICTIONARY_CLASSES, SPECIAL_TOKENS, dictionary_words

_Entry = tuple[str, str, Any]  # its place, its word and its numbers


def read_vectors(path: Path, tokens: Sequence[str], width: int, encoding: str = "utf-8") -> Matrix:
    """A row for each token: that of its own spelling, else that of its lower case, else zeros."""
    wanted = {*tokens, *(token.lower() for token in tokens)}
    found: dict[str, Matrix] = {}
    for place, word, numbers in (
        _pickled(path, width) if path.suffix == ".pth" else _text(path, width, encoding)
    ):
        if word in wanted and word not in found:
            try:
                with np.errstate(over="ignore"):
                    found[word] = np.array(numbers, np.float32)
            except ValueError:
                raise UserError(
                    f"{place}: the vector of '{word}' has something that is not a number."
                ) from None
            if not np.isfinite(found[word]).all():
                raise UserError(f"{place}: the vector of '{word}' has a number that is not finite.")
    vectors = np.zeros((len(tokens), width), np.float32)
    for number, token in itertools.islice(enumerate(tokens), len(SPECIAL_TOKENS), None):
        vectors[number] = found.get(token, found.get(token.lower(), 0))
    if not vectors.any():
        raise UserError(f"{named('embeddings.files')}: {path} has none of the vocabulary's words.")
    return vectors


def _text(path: Path, width: int, encoding: str) -> Iterator[_Entry]:
    declared, count = None, 0
    for number, line in enumerate(split_lines(read_text(path, encoding)), 1):
        # A word may hold Unicode's other spaces.
        if not (fields := [field for field in line.replace("\t", " ").split(" ") if field]):
            continue
        if declared is None and not count and len(fields) == 2 and all(map(str.isdecimal, fields)):
            declared = int(fields[0])
            _check_width(path, int(fields[1]), width)
            continue
        # A word may also be a tab or a space, or hold one, as GloVe's ". . ." does.
        is_blank = len(fields) == width and line[0] in " \t" and _is_number(fields[0])
        if is_blank or (len(fields) > width + 1 and not _is_number(fields[-width - 1])):
            count += 1  # no token has a space in it, so this vector is none of theirs
            continue
        if len(fields) != width + 1:
            raise UserError(
                f"{path}:{number}: {len(fields) - 1} fields follow the word, but {named('model.width')} asks "
                f"for {width} numbers, separated by spaces."
            )
        count += 1
        yield f"{path}:{number}", fields[0], fields[1:]
    if declared not in (None, count):
        raise UserError(f"{path} has {count:,} vectors, but its first line says {declared:,}. Is it cut off?")


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _pickled(path: Path, width: int) -> Iterator[_Entry]:
    content = load_restricted(path, DICTIONARY_CLASSES)
    try:
        vectors = dict(content)["vectors"].detach().float().numpy()
        _, found_width = vectors.shape
        entries = list(zip(dictionary_words(content["dico"]), vectors, strict=True))
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
        raise UserError(f"{path} does not hold word vectors, with dico and vectors.") from None
    _check_width(path, found_width, width)
    return ((str(path), word, vector) for word, vector in entries)


def _check_width(path: Path, found: int, width: int) -> None:
    if found != width:
        raise UserError(
            f"{named('embeddings.files')}: {path} has {found} dimensions, "
            f"but {named('model.width')} is {width}."
        )

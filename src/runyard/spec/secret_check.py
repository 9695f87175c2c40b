"""Stops a secret before it leaves in a pack, a report or an upload."""

import base64
import fnmatch
import itertools
import json
import os
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.text import blocks_of, decode_log
from runyard.spec.archives import Unsearchable, parts_of
from runyard.spec.secret_files import each_written_in, is_secret_file, learn_from_text, text_in
from runyard.spec.secrets import Secrets

NOT_SECRET = "RUNYARD_NOT_SECRET"
_OVERLAP = 8192  # longer than any secret
_SHORTEST_ENCODED = 10  # a shorter one stands in a picture's base64 by chance
_MOST_NAMED = 10


def values_of(known: Secrets) -> list[bytes]:
    return [os.fsencode(value) for _, value in known.distinctive()]


def place_holding(
    path: Path, values: Sequence[bytes], check_time: Callable[[], None] = lambda: None
) -> str | None:
    """Where the file holds one of them, in words that follow its name. Binary files are searched too."""
    if not values:
        return None
    encoded = {form for value in values for form in _encodings(value) if len(form) >= _SHORTEST_ENCODED}
    encoded -= set(values)
    if _holds(content_of(path), values, encoded, check_time):
        return ""
    for part in parts_of(path, check_time):
        if not part.is_verbatim and _holds(part.blocks, values, encoded, check_time):
            return f" ({part.name})" if part.name else ""
    return None


def place_of_secret(path: Path, check_time: Callable[[], None] = lambda: None) -> str | None:
    """Where the file has a secret by its form, in words that follow its name."""

    def in_time(blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            yield block
            check_time()

    for part in parts_of(path, check_time):
        blocks = iter(part.blocks)
        first = next(blocks, b"")
        if not text_in(first[:_OVERLAP]):
            continue
        name, own = os.path.basename(part.name or path), Secrets()
        if is_secret_file(name):
            learn_from_text(name, text_in(first), own)
        line = line_with_secret(decode_log(in_time(itertools.chain([first], blocks))))
        if line or own.values:
            place = f":{line}" if line else ""
            return f" ({part.name}{place})" if part.name else place
    return None


def _holds(
    blocks: Iterable[bytes], values: Sequence[bytes], encoded: set[bytes], check_time: Callable[[], None]
) -> bool:
    tail = b""
    for block in blocks:
        window, tail = tail + block, block[-_OVERLAP:]
        if any(value in window for value in values):
            return True
        if b"\0" not in block:
            unwrapped = window.translate(None, b"\r\n")
            if any(form in unwrapped for form in encoded):
                return True
        check_time()
    return False


def _encodings(value: bytes) -> Iterator[bytes]:
    """As in a URL, in JSON, and in base64, which spells it in one of three ways, by what comes before."""
    yield urllib.parse.quote(value, safe="").encode()
    yield json.dumps(os.fsdecode(value))[1:-1].encode()
    for skipped in range(3):
        rest = value[skipped:]
        yield base64.b64encode(rest[: len(rest) // 3 * 3])


def line_with_secret(pieces: Iterable[str]) -> int | None:
    """The number of a line that has a secret by its form, whether or not that secret is known."""
    tail, lines_before = "", 0
    for piece in pieces:
        window = tail + piece
        if value := next(each_written_in(window), None):
            return lines_before + 1 + window.count("\n", 0, window.find(value))
        tail = window[-_OVERLAP:]
        lines_before += window.count("\n", 0, len(window) - len(tail))
    return None


def content_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from blocks_of(file)


class SecretCheck:
    """Collects what is about to leave. Each thing goes by the name that a user knows it by."""

    def __init__(self, known: Secrets) -> None:
        self.known = known
        self._found: dict[str, str] = {}
        self._allowed = [pattern.strip() for pattern in os.environ.get(NOT_SECRET, "").split(",")]

    def file(self, path: Path, name: str | None = None) -> None:
        name = name or str(path)
        if self.is_allowed(name):
            return
        try:
            place = place_of_secret(path)
            if place is None:
                place = place_holding(path, values_of(self.known))
        except Unsearchable as reason:
            place = f" (or may be: it {reason})"
        if place is not None:
            self.add(name, place)

    def text(self, text: str, name: str) -> None:
        if any(value in text for _, value in self.known.distinctive()):
            self.add(name)
        if line := line_with_secret([text]):
            self.add(name, f":{line}")

    def add(self, name: str, place: str = "") -> None:
        if not self.is_allowed(name) and (place or name not in self._found):
            self._found[name] = name + place

    def refuse_any(self, outcome: str) -> None:
        if not self._found:
            return
        places = list(self._found.values())
        more = f" and {len(places) - _MOST_NAMED:,} more" if len(places) > _MOST_NAMED else ""
        raise UserError(
            f"{outcome}: there is a secret in {', '.join(places[:_MOST_NAMED])}{more}. "
            "If the run wrote that file, remove the secret from it. "
            "If it is code, move the secret to .env and run again. "
            f"If it is not a secret, set {NOT_SECRET}={os.path.basename(next(iter(self._found)))}."
        )

    def is_allowed(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(f"/{name}", f"*/{pattern}") for pattern in self._allowed if pattern)

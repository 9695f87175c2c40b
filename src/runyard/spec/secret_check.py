"""Stops a secret before it leaves in a pack, a report or an upload."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.text import blocks_of, decode_log
from runyard.spec.secret_files import each_written_in, is_secret_file, learn_from_secret_files, text_in
from runyard.spec.secrets import Secrets

NOT_SECRET = "RUNYARD_NOT_SECRET"
_OVERLAP = 8192  # longer than any secret
_MOST_NAMED = 10


def holds_known(blocks: Iterable[bytes], known: Secrets) -> bool:
    """Also looks into binary files, where pickled settings stand as they are."""
    values = [os.fsencode(value) for _, value in known.distinctive()]
    tail = b""
    for block in blocks if values else ():
        window, tail = tail + block, block[-_OVERLAP:]
        if any(value in window for value in values):
            return True
    return False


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


def text_of(path: Path) -> Iterator[str]:
    """Nothing for a binary file."""
    with path.open("rb") as file:
        if text_in(file.read(_OVERLAP)):
            file.seek(0)
            yield from decode_log(blocks_of(file))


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
        own = Secrets()
        if is_secret_file(path.name):
            learn_from_secret_files(path.parent, [path.name], own)
        if own.values or holds_known(content_of(path), self.known):
            self.add(name)
        self._search(text_of(path), name)

    def text(self, text: str, name: str) -> None:
        if any(value in text for _, value in self.known.distinctive()):
            self.add(name)
        self._search([text], name)

    def add(self, name: str, line: int | None = None) -> None:
        if not self.is_allowed(name) and (line or name not in self._found):
            self._found[name] = f"{name}:{line}" if line else name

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

    def _search(self, pieces: Iterable[str], name: str) -> None:
        if line := line_with_secret(pieces):
            self.add(name, line)

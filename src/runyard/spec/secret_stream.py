"""Hides secrets in output that arrives in pieces."""

import os
import re
from collections.abc import Iterator

from runyard.spec.secret_files import each_written_in
from runyard.spec.secret_rules import has_random_stretch
from runyard.spec.secrets import Secrets, as_a_word, is_plain, marker, signatures_in

_CONTEXT = 32  # bytes before a secret that can decide whether it is one
_NAMED = rb"(?i:pass(?:word|wd|phrase)?|pwd?|secret|token|key)[\"']?[ \t]*[=:][ \t]*[\"']?\Z"
_LONGEST = 4096  # of a secret that is found by its form
_PIECE = 1 << 16  # the time to search a piece grows with its length times the secrets in it
_OPEN_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY(?!.*-----END [A-Z ]*-----)", re.DOTALL)
_TOKEN_BACKWARDS = re.compile(r"[\w+/=.-]*", re.ASCII)


class SecretStream:
    """A secret that is a word or a number is hidden where it stands alone.

    With `for_metrics` it is hidden only after a name such as `password=`, since it may also be a metric's
    name, step or value.
    """

    def __init__(self, secrets: Secrets, *, for_metrics: bool = False) -> None:
        self._for_metrics = for_metrics
        self._held = self._before = b""
        self.hide(secrets)

    def hide(self, secrets: Secrets) -> None:
        distinctive = dict(secrets.distinctive())
        self._markers: dict[bytes, bytes] = {}
        self._words: set[bytes] = set()
        patterns = []
        for name, value in secrets.searchable():
            # A key of several lines is printed with whatever line ends and prefixes the job likes.
            lines = [line for line in value.splitlines() if len(line) >= _CONTEXT] if "\n" in value else []
            for text in (value, *lines):
                self._markers[os.fsencode(text)] = marker(name).encode()
                patterns.append(re.escape(text) if name in distinctive else as_a_word(text))
            if name not in distinctive:
                self._words.add(os.fsencode(value))
        self._pattern = re.compile(os.fsencode("|".join(patterns)))

    def feed(self, chunk: bytes, *, is_last: bool = False) -> bytes:
        """An end that may be the start of a secret waits for the next chunk."""
        if not self._markers:
            return chunk
        text, at = self._before + self._held + chunk, len(self._before)
        starts = (_unfinished_from(text, secret, at, secret in self._words) for secret in self._markers)
        end = len(text) if is_last else min(starts)
        parts = []
        if any(secret in text for secret in self._markers):
            for match in self._pattern.finditer(text, at):
                if match.start() < end and self._is_secret(match):
                    parts += [text[at : match.start()], self._markers[match[0]]]
                    at = match.end()
        end = max(at, end)
        self._before, self._held = text[max(0, end - _CONTEXT) : end], text[end:]
        return b"".join([*parts, text[at:end]])

    def _is_secret(self, match: re.Match[bytes]) -> bool:
        if not self._for_metrics or match[0] not in self._words:
            return True
        return re.search(_NAMED, match.string[max(0, match.start() - _CONTEXT) : match.start()]) is not None


class UnknownSecretStream:
    """Hides what is a secret by its form, such as a token that the job read from outside its project."""

    def __init__(self) -> None:
        self._before = self._held = ""

    def feed(self, chunk: bytes, *, is_last: bool = False) -> bytes:
        """An end that may be the start of a token or a key waits for the next chunk."""
        text = self._held + chunk.decode("latin-1")  # which gives any bytes back as they were
        end = len(text) - (0 if is_last else _unfinished_length(text[-_LONGEST:]))
        text, self._held = text[:end], text[end:]
        return "".join(self._hidden(text[at : at + _PIECE]) for at in range(0, end, _PIECE)).encode("latin-1")

    def _hidden(self, piece: str) -> str:
        text, at = self._before + piece, len(self._before)
        self._before = text[-_LONGEST:]
        parts = []
        values = {*each_written_in(text), *(one for one in signatures_in(text) if not is_plain(one))}
        for start, end in sorted(span for value in values for span in _spans(value, text)):
            if end > at:
                parts += [text[at:start], marker("CREDENTIAL")]
                at = end
        return "".join([*parts, text[at:]])


def _unfinished_length(text: str) -> int:
    if key := _OPEN_KEY.search(text):
        return len(text) - key.start()
    word = _TOKEN_BACKWARDS.findall(text[::-1])[0][::-1]
    return len(word) if has_random_stretch(word.encode()) else 0


def _spans(value: str, text: str) -> Iterator[tuple[int, int]]:
    if is_plain(value):
        yield from (match.span() for match in re.finditer(as_a_word(value), text))
        return
    end = 0
    while (start := text.find(value, end)) >= 0:
        end = start + len(value)
        yield start, end


def _unfinished_from(text: bytes, secret: bytes, start: int, is_word: bool) -> int:
    """A whole word is unfinished too, until the next byte shows whether it goes on."""
    at = text.find(secret[:1], max(start, len(text) - len(secret) + (not is_word)))
    while at >= 0 and not secret.startswith(text[at:]):
        at = text.find(secret[:1], at + 1)
    return len(text) if at < 0 else at

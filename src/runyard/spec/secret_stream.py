"""Hides secrets in output that arrives in pieces."""

import os
import re

from runyard.spec.secrets import Secrets, as_a_word, marker

_CONTEXT = 32  # bytes before a secret that can decide whether it is one
_NAMED = rb"(?i:pass(?:word|wd|phrase)?|pwd?|secret|token|key)[\"']?[ \t]*[=:][ \t]*[\"']?\Z"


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


def _unfinished_from(text: bytes, secret: bytes, start: int, is_word: bool) -> int:
    """A whole word is unfinished too, until the next byte shows whether it goes on."""
    at = text.find(secret[:1], max(start, len(text) - len(secret) + (not is_word)))
    while at >= 0 and not secret.startswith(text[at:]):
        at = text.find(secret[:1], at + 1)
    return len(text) if at < 0 else at

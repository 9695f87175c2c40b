"""An attempt's log: what the job prints, without its secrets, in bounded memory."""

import os
from pathlib import Path

from runyard.spec.secrets import Secrets, marker


class JobLog:
    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.failure: str | None = None
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._held = b""
        self._at_line_start = True
        self.hide(secrets)

    def hide(self, secrets: Secrets) -> None:
        self._secrets = [(os.fsencode(value), marker(name).encode()) for name, value in secrets.searchable()]

    def write(self, chunk: bytes) -> bytes:
        """Returns what was logged. An end that may be the start of a secret waits for the next chunk."""
        chunk = self._held + chunk
        for secret, replacement in self._secrets:
            chunk = chunk.replace(secret, replacement)
        cut = min((_unfinished_from(chunk, secret) for secret, _ in self._secrets), default=len(chunk))
        chunk, self._held = chunk[:cut], chunk[cut:]
        self._append(chunk)
        return chunk

    def flush(self) -> bytes:
        chunk, self._held = self._held, b""
        self._append(chunk)
        return chunk

    def say(self, message: str) -> None:
        """Add a line of runyard's own."""
        self.write(("" if self._at_line_start else "\n").encode() + os.fsencode(f"runyard: {message}\n"))

    def close(self) -> None:
        self.flush()
        self._file.close()

    def _append(self, chunk: bytes) -> None:
        if chunk:
            self._at_line_start = chunk.endswith(b"\n")
        try:
            while chunk:
                chunk = chunk[self._file.write(chunk) :]
        except OSError as error:  # the job may still be able to finish, so its output is drained
            self.failure = f"could not write {self._path}: {error.strerror}"


def _unfinished_from(chunk: bytes, secret: bytes) -> int:
    at = chunk.find(secret[:1], max(0, len(chunk) - len(secret) + 1))
    while at >= 0 and not secret.startswith(chunk[at:]):
        at = chunk.find(secret[:1], at + 1)
    return len(chunk) if at < 0 else at

"""Remembers which of a project's files hold no secret, so that each content is searched once."""

import contextlib
import hashlib
import os
from pathlib import Path

from runyard.base.files import write_atomic
from runyard.base.places import cache_dir
from runyard.base.version import VERSION
from runyard.spec.secret_files import text_in, written_in


class CleanFiles:
    """By the checksum of their content. `pack` searches afresh, with the rules of its day."""

    def __init__(self, root: Path) -> None:
        key = os.fsencode(f"{VERSION} {os.getuid()} {root}")
        self._path = cache_dir() / "searched" / f"{hashlib.sha256(key).hexdigest()[:32]}.checksums"
        self._before: set[bytes] = set()
        self._now: set[bytes] = set()
        with contextlib.suppress(OSError):
            self._before = set(self._path.read_bytes().split())

    def holds_secret(self, content: bytes) -> bool:
        checksum = hashlib.sha256(content).hexdigest().encode()
        if checksum not in self._before and written_in(text_in(content)).values:
            return True
        self._now.add(checksum)
        return False

    def save(self) -> None:
        if self._now != self._before:
            with contextlib.suppress(OSError):  # they are searched again
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomic(self._path, b"\n".join(self._now), "owner")

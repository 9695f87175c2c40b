"""Keeps the files that a job writes from other users, until they are known to hold no secret."""

import contextlib
import hashlib
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from runyard.base.readers import own_readers, readers_of, restrict
from runyard.base.units import count
from runyard.spec import notify
from runyard.spec.secret_check import content_of, holds_known, line_with_secret, text_of
from runyard.spec.secrets import Secrets
from runyard.store.privacy import JOBS_FOLDERS, note_secret_files, note_unsearched, unsearched
from runyard.store.records import DamagedRecord
from runyard.store.run import Attempt
from runyard.store.run_files import WrittenFile, written_files

SECONDS = 20.0  # the run still holds its GPUs

T = TypeVar("T")


class SecretSearch:
    def __init__(self, attempt: Attempt, secrets: Secrets) -> None:
        self._attempt, self._run, self._secrets = attempt, attempt.run, secrets
        self._modes: dict[Path, int] = {}  # of the folders to open again
        self._shows_files = False
        self._deadline = 0.0

    def begin(self, *, closes_for_good: bool) -> None:
        """Before the job starts, so that a kill leaves nothing open."""
        note_unsearched(self._attempt, unsearched(self._run) | self._names())
        folders = [self._run.path / name for name in JOBS_FOLDERS]
        for folder in (folder for folder in folders if folder.is_dir() and not folder.is_symlink()):
            mode = stat.S_IMODE(folder.stat().st_mode)
            self._shows_files |= not closes_for_good and readers_of(folder, Path("/")) != "owner"
            if closes_for_good or (self._shows_files and self._secrets.distinctive()):
                with contextlib.suppress(PermissionError):  # a colleague began the run
                    restrict(folder, "owner")
                if not closes_for_good:
                    self._modes[folder] = mode

    def finish(self, say: Callable[[str], None]) -> None:
        """A file that holds a secret, or that there was no time to search, stays its owner's alone."""
        if not (self._secrets.distinctive() or self._shows_files):
            return
        self._deadline = time.monotonic() + SECONDS
        with contextlib.suppress(OSError, DamagedRecord):  # the folders then stay closed
            if left := self._search(self._written()):
                say(
                    f"there was no time to search {count(len(left), 'file')} for secrets, "
                    f"such as {left[0].path}, so only you can read {'them' if left[1:] else 'it'}."
                )
            else:
                note_unsearched(self._attempt, unsearched(self._run) - self._names())
            for folder, mode in self._modes.items():
                with contextlib.suppress(OSError):  # the job may have removed it
                    if not folder.is_symlink() and stat.S_IMODE(folder.stat().st_mode) == mode & ~0o077:
                        folder.chmod(mode)

    def _search(self, files: list[WrittenFile]) -> list[WrittenFile]:
        """Returns those that there was no time for."""
        found, left = {}, []
        for file in files:
            path = file.location
            try:
                if holds_known(self._in_time(content_of(path)), self._secrets):
                    found[self._checksum(path)] = file.size
                elif not self._shows_secret(path):
                    continue
            except TimeoutError:
                left.append(file)
            except (FileNotFoundError, PermissionError):  # such as one that a container's root made
                continue
            self._close(path)
        if found:
            note_secret_files(self._attempt, found)
        return left

    def _close(self, path: Path) -> None:
        """A hard link shares its mode with a file that may not be the run's, so its folder is closed."""
        closed = path.parent if path.stat().st_nlink > 1 else path
        self._modes.pop(closed, None)
        restrict(closed, "owner")

    def _shows_secret(self, path: Path) -> bool:
        """One that the job read elsewhere, which `pack` finds by itself."""
        is_open = self._shows_files and own_readers(path) != "owner"
        return is_open and line_with_secret(self._in_time(text_of(path))) is not None

    def _written(self) -> list[WrittenFile]:
        """Smallest first, with those of attempts that were set aside."""
        earlier = [attempt for attempt in self._run.attempts() if (attempt.path / "output").exists()]
        files = [file for attempt in (None, *earlier) for file in written_files(self._run, attempt)]
        plain = [file for file in files if file.location.is_file() and not file.location.is_symlink()]
        return sorted(plain, key=lambda file: file.size)

    def _checksum(self, path: Path) -> str:
        checksum = hashlib.sha256()
        for block in self._in_time(content_of(path)):
            checksum.update(block)
        return checksum.hexdigest()

    def _in_time(self, pieces: Iterable[T]) -> Iterator[T]:
        self._check_time()
        for piece in pieces:
            yield piece
            self._check_time()

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise TimeoutError

    def _names(self) -> set[str]:
        """Of the job's secrets, without those that only runyard uses."""
        names = (name for name, _ in self._secrets.distinctive())
        return {name for name in names if not name.startswith(("RUNYARD_", notify.PREFIX))}

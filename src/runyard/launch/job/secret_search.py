"""Keeps the files that a job writes from other users, until they are known to hold no secret."""

import contextlib
import hashlib
import math
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from runyard.base.readers import is_reachable, restrict
from runyard.base.units import count
from runyard.launch.job.private_originals import MOST_FILES, private_excerpts
from runyard.launch.project.recorded_secrets import has_secret_in_code
from runyard.spec import notify
from runyard.spec.archives import Unsearchable
from runyard.spec.secret_check import content_of, place_holding, place_of_secret, values_of
from runyard.spec.secrets import MARKER, Secrets, marker
from runyard.store.privacy import (
    JOBS_FOLDERS,
    modes_to_restore,
    note_modes,
    note_secret_files,
    note_unsearched,
    secret_check,
    unsearched,
    why_closed,
)
from runyard.store.records import DamagedRecord
from runyard.store.run import Attempt, Run
from runyard.store.run_files import WrittenFile, folder_of, written_files

SECONDS = 20.0  # the run still holds its GPUs


def close_folders(attempt: Attempt) -> None:
    """Before anything is written there, so that a kill leaves nothing open."""
    run, request = attempt.run, attempt.request()
    if request.code is None:  # a built-in recipe writes only checkpoints, whose settings hold markers
        return
    is_given_secret = MARKER.search(msgspec.json.encode(request.job.but(notify=[])).decode())
    is_for_good = bool(is_given_secret) or has_secret_in_code(run, request.code)
    folders = [run.path / name for name in JOBS_FOLDERS]
    folders = [folder for folder in folders if os.path.isdir(folder) and not folder.is_symlink()]
    if is_for_good:
        for earlier in run.attempts():
            note_modes(earlier, {})
    else:
        folders = list(filter(is_reachable, folders))
        modes = {folder.name: stat.S_IMODE(folder.stat().st_mode) for folder in folders}
        note_modes(attempt, modes_to_restore(attempt) | modes)
    for folder in folders:
        with contextlib.suppress(PermissionError):  # a colleague began the run
            restrict(folder, "owner")


def search_later(run: Run, say: Callable[[str], None]) -> None:
    """For a run that nothing writes to: one that was killed, or whose files were pulled."""
    if run.path.stat().st_uid == os.getuid() and any(map(modes_to_restore, run.attempts())):
        known = secret_check([run]).known
        known.unresolved(list(map(marker, unsearched(run))))
        SecretSearch(run.latest(), known).finish(say, math.inf)


class SecretSearch:
    def __init__(self, attempt: Attempt, secrets: Secrets) -> None:
        self._attempt, self._run, self._secrets = attempt, attempt.run, secrets
        self._deadline = 0.0

    def begin(self) -> None:
        if self._attempt.request().code is not None:
            note_unsearched(self._attempt, unsearched(self._run) | self._names())
        close_folders(self._attempt)

    def finish(self, say: Callable[[str], None], seconds: float | None = None) -> None:
        """A file that holds a secret, or that there was no time to search, stays its owner's alone."""
        self._deadline = time.monotonic() + (seconds or SECONDS)
        with contextlib.suppress(OSError, DamagedRecord):  # the folders then stay closed
            closed = dict(self._closed_folders())
            if not (self._secrets.distinctive() or closed) or why_closed(self._run):
                return
            files = self._written()
            excerpts = private_excerpts(self._run) if closed and files else []
            if excerpts is None:
                say(f"the job was given over {MOST_FILES} private files, so only you can read its own.")
                closed.clear()
            lacking = unsearched(self._run) - self._names()
            if left := self._search(files, excerpts or [], closed):
                say(
                    f"there was no time to search {count(len(left), 'file')} for secrets, "
                    f"such as {left[0].path}, so only you can read {'them' if left[1:] else 'it'}."
                )
            else:
                note_unsearched(self._attempt, lacking)
            if lacking and closed:
                say(
                    f"only you can read the files of run {self._run.id} until they are searched for its "
                    f"secrets. Set {' and '.join(sorted(lacking))} as it had, and run `runyard gc`."
                )
            else:
                self._open(closed)

    def _closed_folders(self) -> Iterator[tuple[Path, int]]:
        """With the modes that they had. A killed attempt's are among them, and may have been set aside."""
        for attempt in self._run.attempts():
            for name, mode in modes_to_restore(attempt).items():
                yield folder_of(self._run, attempt).holder / name, mode

    def _open(self, closed: dict[Path, int]) -> None:
        for folder, mode in closed.items():
            with contextlib.suppress(OSError):  # the job may have removed it
                if not folder.is_symlink() and stat.S_IMODE(folder.stat().st_mode) == mode & ~0o077:
                    folder.chmod(mode)
        for attempt in self._run.attempts():
            note_modes(attempt, {})

    def _search(
        self, files: list[WrittenFile], excerpts: list[bytes], closed: dict[Path, int]
    ) -> list[WrittenFile]:
        """Returns those that there was no time for."""
        known, found, left = values_of(self._secrets), {}, []
        for file in files:
            path = file.location
            try:
                self._check_time()
                if place_holding(path, known, self._check_time) is not None:
                    found[self._checksum(path)] = file.size
                elif not (closed and self._would_show_secret(path, excerpts)):
                    continue
            except (TimeoutError, Unsearchable):
                left.append(file)
            except (FileNotFoundError, PermissionError):  # such as one that a container's root made
                continue
            # A hard link shares its mode with a file that may not be the run's, so its folder is closed.
            place = path.parent if path.stat().st_nlink > 1 else path
            closed.pop(place, None)
            restrict(place, "owner")
        if found:
            note_secret_files(self._attempt, found)
        return left

    def _would_show_secret(self, path: Path, excerpts: list[bytes]) -> bool:
        """One that the job read elsewhere, which `pack` finds by itself; or a private file's content."""
        return bool(path.stat().st_mode & 0o044) and (
            place_of_secret(path, self._check_time) is not None
            or place_holding(path, excerpts, self._check_time) is not None
        )

    def _written(self) -> list[WrittenFile]:
        """Smallest first, with those of attempts that were set aside."""
        earlier = [attempt for attempt in self._run.attempts() if (attempt.path / "output").exists()]
        files = [file for attempt in (None, *earlier) for file in written_files(self._run, attempt)]
        plain = [file for file in files if file.location.is_file() and not file.location.is_symlink()]
        return sorted(plain, key=lambda file: file.size)

    def _checksum(self, path: Path) -> str:
        checksum = hashlib.sha256()
        for block in content_of(path):
            checksum.update(block)
            self._check_time()
        return checksum.hexdigest()

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise TimeoutError

    def _names(self) -> set[str]:
        """Of the job's secrets, without those that only runyard uses."""
        names = (name for name, _ in self._secrets.distinctive())
        return {name for name in names if not name.startswith(("RUNYARD_", notify.PREFIX))}

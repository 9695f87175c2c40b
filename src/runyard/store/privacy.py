"""Who may read a run, and which of its files hold a secret.

Only the owner may read the files of a job that has a secret in its code or settings, or a file of up to 16 MB
that a job wrote a secret to. A recorded file or a cache is as private as its original, counting the folders
above it, and a pack or a report is as private as the most private thing in it.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from runyard.base.files import file_digest, walk_files, write_atomic
from runyard.base.places import is_url, locations_in
from runyard.base.readers import Readers, narrowest, readers_of, restrict
from runyard.spec.secret_check import SecretCheck, holds_known, holds_token
from runyard.spec.secret_files import learn_from_secret_files
from runyard.spec.secrets import Secrets
from runyard.store import records
from runyard.store.records import DamagedRecord, RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.snapshots import Snapshots

_SECRET_FILES = "secret-files.json"
_LARGEST_SEARCHED = 16 << 20  # at the end of an attempt, which must not wait for its weights to be read


def readers_of_run(record: RunRecord, home: Path) -> Readers:
    """Its record and log tell of its project, job file, parent and data, so it is as private as each."""
    return readers_of_runs([record], home)[0]


def readers_of_runs(runs: list[RunRecord], home: Path) -> list[Readers]:
    """What trials have in common is looked at once."""

    @functools.cache
    def of_original(path: str) -> Readers:
        return readers_of(Path(path), home / str(runs[0].id))

    return [narrowest(map(of_original, _originals(record, home))) for record in runs]


def _originals(record: RunRecord, home: Path) -> list[str]:
    job = record.job
    originals = [record.file, record.parent and f"{home}/{record.parent.id}"]
    originals += [record.code.root, job.directory] if record.code else []
    originals += [path for path in locations_in(job.config.get("data")) if job.recipe and not is_url(path)]
    return [path for path in originals if path]


def close_outputs(run: Run) -> None:
    """For a job that has a secret in its code or settings, and may copy it anywhere."""
    for folder in _folders_of_the_job(run):
        restrict(folder, "owner")


def close_until_searched(run: Run) -> dict[Path, int]:
    """For a job that knows a secret, which a kill must not leave open. Returns the modes to `reopen` with."""
    folders = list(filter(_is_open_to_others, _folders_of_the_job(run)))
    modes = {folder: stat.S_IMODE(folder.stat().st_mode) for folder in folders}
    for folder in folders:
        with contextlib.suppress(PermissionError):  # a colleague began the run
            restrict(folder, "owner")
    return modes


def reopen(modes: dict[Path, int]) -> None:
    for folder, mode in modes.items():
        with contextlib.suppress(OSError):  # the job may have removed it
            if not folder.is_symlink() and stat.S_IMODE(folder.stat().st_mode) == mode & ~0o077:
                folder.chmod(mode)


def close_logs_with_tokens(attempt: Attempt) -> None:
    """A log hides only the secrets that were known, and a job may print one that it read elsewhere."""
    for log in filter(_is_open_to_others, attempt.rank_logs().values()):
        with contextlib.suppress(OSError):
            if holds_token(log):
                restrict(log, "owner")


def close_files_with_secrets(attempt: Attempt, secrets: Secrets) -> None:
    """Close each file that the job wrote a secret to, and note it for `pack`, which may not know it."""
    if not secrets.distinctive():
        return
    found = []
    for path in _written(attempt.run):
        with contextlib.suppress(OSError):  # such as one that a container's root made
            if path.stat().st_size <= _LARGEST_SEARCHED and holds_known(path, secrets):
                found.append(file_digest(path))
                restrict(path, "owner")
    if found:
        write_atomic(attempt.path / _SECRET_FILES, records.encode(found), "owner")


def secret_check(runs: list[Run]) -> SecretCheck:
    """One that knows the secrets of the environment and of these runs' projects."""
    known = Secrets.from_environment()
    seen = set()
    for run in runs:
        with contextlib.suppress(DamagedRecord, OSError):
            code = (record := run.record()).code
            if (project := (record.job.directory, code and code.stored)) in seen:
                continue
            seen.add(project)
            if code and code.stored:
                snapshot = Snapshots(run.path.parent).read(code.stored)
                learn_from_secret_files(Path(code.root), snapshot.linked + snapshot.data, known)
            learn_from_secret_files(Path(record.job.directory), os.listdir(record.job.directory), known)
    return SecretCheck(known)


def check_pack(runs: list[Run], members: dict[Path, str], target: Path) -> Readers:
    """Stop if one of the files, given with their checksums, holds a secret. Returns who may read them all."""
    check, store = secret_check(runs), Snapshots(runs[0].path.parent)
    noted = _noted_checksums(runs)
    readers = {readers_of(path, target) for path in members}
    searched = set()
    for manifest in (path for path in members if path.parent == store.path):
        snapshot = store.read(manifest.stem)
        readers |= {entry.readers for entry in snapshot.files.values()}
        for name, entry in snapshot.files.items():
            if name in snapshot.secret:
                check.add(name)
            if entry.sha256 not in searched:
                check.file(store.content_path(entry.sha256), name)
            searched.add(entry.sha256)
    for path, checksum in members.items():
        if checksum not in searched and path.parent != store.path:
            if checksum in noted:
                check.add(str(path))
            check.file(path)
            searched.add(checksum)
    check.refuse_any("nothing was packed")
    return narrowest(readers)


def is_noted_as_secret(run: Run, path: Path) -> bool:
    """Whether the file held one of the job's secrets when an attempt ended."""
    noted = _noted_checksums([run])
    return bool(noted) and path.stat().st_size <= _LARGEST_SEARCHED and file_digest(path) in noted


def _noted_checksums(runs: list[Run]) -> set[str]:
    notes = (attempt.path / _SECRET_FILES for run in runs for attempt in run.attempts())
    return {checksum for note in notes for checksum in records.read(note, list[str]) or []}


def _is_open_to_others(path: Path) -> bool:
    return readers_of(path, Path("/")) != "owner"


def _folders_of_the_job(run: Run) -> list[Path]:
    folders = (run.path / "tree", run.work_dir, run.output_dir)
    return [folder for folder in folders if folder.is_dir() and not folder.is_symlink()]


def _written(run: Run) -> Iterator[Path]:
    for folder in _folders_of_the_job(run):
        yield from (path for path in walk_files(folder) if not path.is_symlink() and path.is_file())

"""Who may read a run, and which of its files hold a secret.

A recorded file or a cache is as private as its original, counting the folders above it, and a pack or a
report is as private as the most private thing in it.
"""

import contextlib
import functools
import os
from collections.abc import Iterable
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import file_digest, walk_files, write_atomic
from runyard.base.places import is_url, locations_in
from runyard.base.readers import Readers, narrowest, readers_of, readers_of_all
from runyard.spec.job import Job
from runyard.spec.secret_check import NOT_SECRET, SecretCheck
from runyard.spec.secret_files import learn_from_secret_files
from runyard.spec.secrets import Secrets, marker
from runyard.spec.values import has_key, lookup
from runyard.store import records
from runyard.store.records import DamagedRecord, RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.snapshots import Snapshots

JOBS_FOLDERS = ("tree", "work", "output")
_SECRET_FILES = "secret-files.json"
_CLOSED = "closed.json"
_UNSEARCHED = "unsearched.json"


def readers_of_run(record: RunRecord, home: Path) -> Readers:
    """It tells of its project, job file, parent, weights and data, so it is as private as each."""
    return readers_of_runs([record], home)[0]


def readers_of_runs(runs: list[RunRecord], home: Path) -> list[Readers]:
    """What trials have in common is looked at once."""

    copy = home / str(runs[0].id) if runs else home

    @functools.cache
    def of_original(path: str) -> Readers:
        return readers_of(Path(path), copy)

    @functools.cache
    def of_data(path: str) -> Readers:
        return narrowest([of_original(path), readers_of_all(data_files(Path(path)), copy)])

    return [
        narrowest([*map(of_original, _originals(record, home)), *map(of_data, data_paths(record.job))])
        for record in runs
    ]


def _originals(record: RunRecord, home: Path) -> list[str]:
    job = record.job
    originals = [record.file, record.parent and f"{home}/{record.parent.id}"]
    originals += [record.code.root, job.directory] if record.code else []
    for key in record.weights:
        if has_key(job.config, key) and os.path.isabs(path := str(lookup(job.config, key))):
            originals += [path, path.rpartition("@")[0]]  # a run may be named with its checkpoint
    return [path for path in originals if path]


def data_paths(job: Job) -> list[str]:
    return [path for path in locations_in(job.config.get("data")) if job.recipe and not is_url(path)]


def data_files(path: Path) -> list[Path]:
    """A file, a folder's files, or those that a name with a glob or with `XX` for a language means."""
    matches = [path] if path.exists() else sorted(path.parent.glob(path.name.replace("XX", "*")))
    return [file for match in matches for file in (match, *walk_files(match)) if file.is_file()]


def why_closed(run: Run) -> str | None:
    """None if this user can enter the job's folders."""
    folders = filter(os.path.isdir, (run.path / name for name in JOBS_FOLDERS))
    if all(os.access(folder, os.R_OK | os.X_OK) for folder in folders):
        return None
    if any(modes_to_restore(attempt) for attempt in run.attempts()):
        return (
            f"only its owner can read the files of run {run.id} until they have been searched for secrets. "
            "That is done when the job ends, or after a kill by the owner's `runyard gc`."
        )
    return f"only its owner can read the files of run {run.id}."


def refuse_closed(run: Run) -> None:
    """Else a colleague would take the run to have written nothing."""
    if reason := why_closed(run):
        raise UserError(reason)


def modes_to_restore(attempt: Attempt) -> dict[str, int]:
    """Of the job's folders that the attempt closed, and that no search has opened since."""
    modes = records.read_if_whole(attempt.path / _CLOSED, dict[str, int]) or {}
    return {name: mode for name, mode in modes.items() if name in JOBS_FOLDERS}


def note_modes(attempt: Attempt, modes: dict[str, int]) -> None:
    if modes:
        records.write(attempt.path / _CLOSED, modes)
    else:
        (attempt.path / _CLOSED).unlink(missing_ok=True)


def note_secret_files(attempt: Attempt, sizes: dict[str, int]) -> None:
    """By checksum, the files that the job wrote a secret to, since `pack` may not know that secret."""
    sizes = (records.read_if_whole(attempt.path / _SECRET_FILES, dict[str, int]) or {}) | sizes
    write_atomic(attempt.path / _SECRET_FILES, records.encode(sizes), "owner")


def note_unsearched(attempt: Attempt, names: set[str]) -> None:
    if names != unsearched(attempt.run):
        records.write(attempt.path / _UNSEARCHED, sorted(names))


def unsearched(run: Run) -> set[str]:
    """The names of the secrets that the job knew, and that some of its files were never searched for."""
    paths = (attempt.path / _UNSEARCHED for attempt in reversed(run.attempts()))
    notes = (records.read_if_whole(path, list[str]) for path in paths)
    return set(next((note for note in notes if note is not None), []))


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
    for run in runs:
        refuse_closed(run)
    check, store = secret_check(runs), Snapshots(runs[0].path.parent)
    noted = _noted_sizes(runs)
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
    for run in runs:
        _learn_unsearched(run, (path for path in members if members[path] not in searched), check)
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
    noted = _noted_sizes([run])
    return path.stat().st_size in noted.values() and file_digest(path) in noted


def _noted_sizes(runs: list[Run]) -> dict[str, int]:
    notes = (attempt.path / _SECRET_FILES for run in runs for attempt in run.attempts())
    return dict(pair for note in notes for pair in (records.read(note, dict[str, int]) or {}).items())


def _learn_unsearched(run: Run, files: Iterable[Path], check: SecretCheck) -> None:
    """A search that the run did not finish can be made up for only by someone who knows its secrets."""
    if not (names := unsearched(run)):
        return
    lacking = [
        name for name in check.known.unresolved(list(map(marker, names))) if not check.is_allowed(name)
    ]
    holders = [run.path, *(attempt.path for attempt in run.attempts())]
    folders = {holder / name for holder in holders for name in JOBS_FOLDERS}
    if lacking and not all(folders.isdisjoint(path.parents) for path in files):
        raise UserError(
            f"nothing was packed: the files of run {run.id} have yet to be searched for its secrets. "
            f"Set the variable {' and '.join(sorted(lacking))} as the run had it. "
            f"If the job cannot have saved it, set {NOT_SECRET}={','.join(sorted(lacking))}."
        )

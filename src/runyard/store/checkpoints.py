"""Checkpoint folders: publishing, finding, verifying and pruning. What the files hold is the trainer's."""

import contextlib
import hashlib
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.base.files import file_digest, link_or_copy, remove_tree, revalidate, sync, walk_files
from runyard.store import records
from runyard.store.records import FORMAT, DamagedRecord, Record
from runyard.store.remote_homes import report_of
from runyard.store.run import Attempt, Run, counted_steps

MANIFEST = "manifest.json"


class StoredFile(Record, kw_only=True):
    size: int
    sha256: str


class Manifest(Record, kw_only=True):
    format: int = FORMAT
    step: int
    score: float | None = None  # the validation result at this step, signed so that lower is better
    files: dict[str, StoredFile]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int

    def manifest(self) -> Manifest:
        return records.require(self.path / MANIFEST, Manifest)

    @property
    def is_inherited(self) -> bool:
        return self.path.parent.parent.name == Attempt.folder_name(0)

    def score(self) -> float | None:
        if self.is_inherited:  # the parent may have been scored on other data
            return None
        try:
            return self.manifest().score
        except DamagedRecord:
            return None

    def damage(self) -> str | None:
        """What is wrong with the checkpoint, or None if every file matches the manifest."""
        try:
            manifest = self.manifest()
        except DamagedRecord as error:
            return str(error)
        for name, expected in manifest.files.items():
            file = self.path / name
            if not file.is_file():
                return f"{file} is missing."
            if (size := file.stat().st_size) != expected.size:
                return f"{file} has {size:,} bytes, not {expected.size:,}."
            if file_digest(file) != expected.sha256:
                return f"{file} does not match its checksum."
        return None


def folder_for(attempt_path: Path, step: int) -> Path:
    return attempt_path / "checkpoints" / f"step-{step:08}"


@contextlib.contextmanager
def publishing(
    attempt: Attempt, step: int, score: float | None = None, sealed: Mapping[str, StoredFile] | None = None
) -> Iterator[Path]:
    """Yield a folder to fill. It becomes a checkpoint when the block ends, or leaves no trace.

    By then, `sealed` must hold the files that other processes have contributed, and may hold any others that
    have been flushed to the disk.
    """
    final = folder_for(attempt.path, step)
    with contributing(attempt, step) as draft:
        try:
            yield draft
            files = dict(sealed or {})
            for file in walk_files(draft):
                if (name := file.relative_to(draft).as_posix()) not in files:
                    files[name] = _seal(file)
            records.write(draft / MANIFEST, Manifest(step=step, score=score, files=files))
            attempt.ensure_newest()
            draft.rename(final)
            sync(final.parent)
            sync(attempt.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def contributing(attempt: Attempt, step: int) -> Iterator[Path]:
    """Yield the folder that becomes this step's checkpoint once one process has published it."""
    final = folder_for(attempt.path, step)
    draft = final.with_name(f".{final.name}.partial")
    try:
        attempt.ensure_newest()
        draft.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        attempt.ensure_newest()  # a newer attempt clears this one's draft away
        raise RunyardError(f"could not write the checkpoint {final}: {error.strerror or error}.") from error


def write_file(path: Path, pieces: Iterable[memoryview]) -> StoredFile:
    """Write a file of a draft and describe it for the manifest, without reading it back or flushing it."""
    digest = hashlib.sha256()
    try:
        with path.open("wb") as file:
            for piece in pieces:
                file.write(piece)
                digest.update(piece)
            return StoredFile(size=file.tell(), sha256=digest.hexdigest())
    except OSError:
        path.unlink(missing_ok=True)  # a full disk needs room for the record of the failure
        raise


def report_file(path: Path, stored: StoredFile) -> None:
    """Tell the publishing process that a contributed file is on the disk. The draft may then go at once."""
    report = _report_of(path)
    unfinished = report.with_suffix(".tmp")
    unfinished.write_bytes(msgspec.json.encode(stored))
    unfinished.rename(report)


def take_report(path: Path) -> StoredFile | None:
    """What `report_file` said of this file, if it has been called yet."""
    revalidate(path.parent)
    report = _report_of(path)
    if report.name not in os.listdir(path.parent):  # which fails if the draft has gone
        return None
    stored = msgspec.json.decode(report.read_bytes(), type=StoredFile)
    report.unlink()
    return stored


def _report_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.json")


def _seal(file: Path) -> StoredFile:
    """Flush a finished file to the disk, and describe it for the manifest."""
    sync(file)
    return StoredFile(size=file.stat().st_size, sha256=file_digest(file))


def checkpoints(run: Run) -> list[Checkpoint]:
    """The run's checkpoints by step, damaged ones included, without those past a later resume point."""
    attempts = run.attempts()
    revalidate(*(attempt.folder for attempt in attempts))
    by_step = {
        found.step: found
        for attempt, limit in zip(attempts, counted_steps(attempts), strict=True)
        for found in _stored_in(attempt)
        if found.step <= limit
    }
    return [by_step[step] for step in sorted(by_step)]


def newest_whole(run: Run) -> Checkpoint | None:
    """The checkpoint to continue from. Each damaged one that is passed over is named."""
    return _first_whole(checkpoints(run)[::-1])


def best(run: Run) -> Checkpoint | None:
    """The checkpoint with the best validation result, unverified."""
    return next(iter(_by_score(checkpoints(run))), None)


def best_score(run: Run) -> float:
    """What an evaluation must beat. Lower is better."""
    scores = (found.score() for found in checkpoints(run))
    return min((score for score in scores if score is not None), default=math.inf)


def choose(run: Run, at: str) -> Checkpoint:
    """The verified checkpoint that `last`, `best` or a step number names."""
    stored = checkpoints(run)
    if not stored:
        there = f" here. Fetch it first: runyard pull {run.id}" if report_of(run.latest()) else "."
        raise UserError(f"run {run.id} has no checkpoint{there}")
    if at == "last":
        candidates = stored[::-1]
    elif at == "best":
        if not (candidates := _by_score(stored)):
            raise UserError(f"run {run.id} has no evaluated checkpoint, so none is the best; use --at last.")
    elif not (candidates := [found for found in stored if at.isdecimal() and found.step == int(at)]):
        steps = ", ".join(str(found.step) for found in stored)
        raise UserError(f"run {run.id} has no checkpoint at '{at}'. Choose last, best or a step: {steps}.")
    if (whole := _first_whole(candidates)) is None:
        raise UserError(f"run {run.id} has no undamaged checkpoint at '{at}'.")
    return whole


def surplus(run: Run, keep: int) -> list[Path]:
    """The folders that are not among the last `keep` checkpoints or the best, half-written ones included."""
    counted = checkpoints(run)
    kept = {found.path for found in counted[-keep:] + _by_score(counted)[:1]}
    return [path for path in folders(run) if path not in kept]


def folders(run: Run) -> list[Path]:
    """Checkpoints and their drafts, but not what the user keeps beside them or has linked to."""
    return sorted(
        path
        for path in run.path.glob("attempt-*/checkpoints/*")
        if re.fullmatch(r"step-\d{8,}|\.+step-\d{8,}\..*(?:partial|tmp)", path.name)
        and not (path.is_symlink() or path.parent.is_symlink())
    )


def prune(attempt: Attempt, keep: int) -> None:
    doomed = surplus(attempt.run, keep)
    attempt.ensure_newest()  # after the listing, so that nothing of a newer attempt can be in it
    for folder in doomed:
        with contextlib.suppress(OSError):  # a stale attempt may be writing in, or removing, its draft
            remove_tree(folder)


def inherit(checkpoint: Checkpoint, run_path: Path) -> None:
    """Give a new run its own links to a checkpoint, so that it outlives the run that it came from."""
    target = folder_for(run_path / Attempt.folder_name(0), checkpoint.step)
    shutil.copytree(checkpoint.path, target, copy_function=link_or_copy)


def _stored_in(attempt: Attempt) -> list[Checkpoint]:
    folders = (attempt.path / "checkpoints").glob("step-*")
    return [Checkpoint(path, int(path.name[5:])) for path in folders if path.name[5:].isdecimal()]


def _by_score(stored: list[Checkpoint]) -> list[Checkpoint]:
    scored = [(score, found) for found in stored if (score := found.score()) is not None]
    return [found for _, found in sorted(scored, key=lambda pair: pair[0])]


def _first_whole(candidates: list[Checkpoint]) -> Checkpoint | None:
    for candidate in candidates:
        if (damage := candidate.damage()) is None:
            return candidate
        notice(f"warning: the checkpoint at step {candidate.step} is damaged and was skipped: {damage}")
    return None

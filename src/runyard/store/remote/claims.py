"""Decides who may write to a `model_dir`.

A writer takes the next number, writes its claim, lists the claims, and gives way if it sees a rival. It
removes nothing of a later writer's, and a later writer's checkpoint outranks any earlier writer's.
"""

import os
import time
from pathlib import Path

from runyard.base import storage
from runyard.base.errors import UserError
from runyard.base.storage import NotFound, StorageError
from runyard.store import records
from runyard.store.records import FORMAT, Record
from runyard.store.remote.folder import RemoteFolder, generation, new_writer
from runyard.store.run import Attempt, Superseded

_KNOWN = "mirror.json"


class Claim(Record, kw_only=True):
    """Only its name decides anything. The content is for people."""

    format: int = FORMAT
    host: str
    attempt: str
    time: float


class KnownWriters(Record, kw_only=True):
    """`mirror.json` in an attempt's folder: writers that this copy of the run has been, or descends from."""

    writers: list[str]


def ensure_unused(url: str) -> None:
    """Refuse a folder that another run has used, before a new run is made. `claim` has the last word."""
    folder = RemoteFolder(url)
    _refuse_strangers(folder, folder.writers(), set())


def writers_of(url: str) -> list[str]:
    return RemoteFolder(url).writers()


def remember(attempt_path: Path, writers: list[str]) -> None:
    earlier = records.read(attempt_path / _KNOWN, KnownWriters) or KnownWriters(writers=[])
    records.write(attempt_path / _KNOWN, KnownWriters(writers=earlier.writers + writers))


def claim(folder: RemoteFolder, attempt: Attempt) -> str:
    """Become the folder's newest writer, and return that writer's name."""
    attempt.ensure_newest()
    notes = (records.read(earlier.path / _KNOWN, KnownWriters) for earlier in attempt.run.attempts())
    known = {writer for note in notes if note for writer in note.writers}
    present = folder.writers()
    _refuse_strangers(folder, present, known)

    writer = new_writer(generation(present[-1]) + 1 if present else 1)
    remember(attempt.path, [writer])  # first, or a kill could leave a claim that the run takes for another's
    content = records.encode(Claim(host=os.uname().nodename, attempt=attempt.folder, time=time.time()))
    try:
        storage.write(folder.claim_of(writer), content)
    except NotFound:
        raise UserError(f"cannot write to {folder.url}: there is no such bucket.") from None

    # Of two that write and then look, at least one sees the other. Whoever does must give way.
    contenders = [other for other in folder.writers() if generation(other) >= generation(writer)]
    if writer not in contenders:
        raise StorageError(
            f"{folder.url} does not list a file that was just written, so it cannot keep a run."
        )
    if len(contenders) > 1:
        storage.remove(folder.claim_of(writer))
        raise UserError(
            f"another run began to use {folder.url} at the same moment; this run did not start. "
            "Choose another model_dir."
        )
    return writer


def ensure_newest(folder: RemoteFolder, writer: str) -> None:
    present = folder.writers()
    if present and generation(present[-1]) > generation(writer):
        raise Superseded(f"the run has been continued elsewhere from {folder.url}; this copy stops.")
    if writer not in present:
        if present:
            raise Superseded(f"{folder.url} was emptied and another run now uses it; this one stops.")
        raise StorageError(f"{folder.claim_of(writer)} has been removed; resume the run to claim it again.")


def _refuse_strangers(folder: RemoteFolder, present: list[str], known: set[str]) -> None:
    ours = [generation(writer) for writer in present if writer in known]
    if present and not ours:
        raise UserError(
            f"{folder.url} belongs to another run. Choose another model_dir, or continue that run with "
            f"`runyard resume {folder.url}`."
        )
    if ours and generation(present[-1]) > max(ours):
        raise UserError(
            f"this run has been continued elsewhere since it last wrote to {folder.url}. "
            f"To go on from that newer state, use `runyard resume {folder.url}`."
        )
    if not present and "checkpoint" in storage.sizes(folder.url):
        raise UserError(
            f"{folder.url} holds a TensorFlow run. Choose another model_dir; to start from those weights, "
            "name this one as restore_dir."
        )

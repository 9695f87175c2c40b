"""Brings a run, or only its newest checkpoint, back from a `model_dir`."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from runyard.base import storage
from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.base.files import claim_folder, sync, temporary_name, write_atomic
from runyard.base.readers import restrict
from runyard.base.storage import NotFound
from runyard.base.units import format_size
from runyard.store import metrics, records
from runyard.store.checkpoints import MANIFEST, Checkpoint, folder_for
from runyard.store.home import Home
from runyard.store.records import DamagedRecord, Outcome, Request, RunRecord, Training
from runyard.store.remote import claims
from runyard.store.remote.folder import METRICS, RECORD, TRAINING, RemoteCheckpoint, RemoteFolder, finished
from runyard.store.run import Attempt, Run


def holds_run(url: str) -> bool:
    return bool(RemoteFolder(url).writers())


def download_checkpoint(url: str, parent: Path) -> Checkpoint:
    """The newest whole checkpoint, verified, in a folder below `parent`. One already there is reused."""
    return _newest_whole(RemoteFolder(url), parent)[1]


def download_run(url: str, home: Home) -> Run:
    """Make a run in `home` that stopped at the folder's newest whole checkpoint, and can be resumed."""
    folder = RemoteFolder(url)
    writers = folder.writers()  # first, so that whoever takes over during the download counts as a stranger
    home.create()
    with _draft(home.path / "download") as staging:
        source, checkpoint = _newest_whole(folder, staging)
        theirs = folder.read(f"{source.writer}/{RECORD}", RunRecord)
        training = folder.read(f"{source.writer}/{TRAINING}", Training)
        rows = storage.read(folder.at(source.writer, METRICS))
        if theirs.code and theirs.code.snapshot:
            notice(
                f"warning: {folder.url} holds no copy of the project, so {theirs.code.root} is used as it is."
            )
        code = theirs.code and msgspec.structs.replace(theirs.code, snapshot=None, sources=None, digest=None)

        def fill(draft: Path) -> None:
            attempt = draft / Attempt.folder_name(1)
            place = folder_for(attempt, checkpoint.step)
            place.parent.mkdir()
            checkpoint.path.rename(place)
            sync(place.parent)
            write_atomic(attempt / metrics.LOGGED, rows)
            records.write(attempt / "training.json", training)
            reason = f"copied from {folder.url} at step {checkpoint.step}"
            records.write(
                attempt / "outcome.json", Outcome(status="interrupted", reason=reason, time=time.time())
            )
            claims.remember(attempt, writers)

        # The numbers of its parent, sweep and needs meant runs of the other home.
        (number,) = home.reserve_runs(1)
        record = msgspec.structs.replace(
            theirs, id=number, code=code, parent=None, files_of=None, trial=None, needs={}
        )
        request = Request(job=record.job, code=code, submitted=record.created, launcher="")
        return home.create_run(record, request, fill).run


def _newest_whole(folder: RemoteFolder, parent: Path) -> tuple[RemoteCheckpoint, Checkpoint]:
    tried: set[RemoteCheckpoint] = set()
    # Listed afresh each time, since a live run may replace a checkpoint while it is being read.
    while candidates := [found for found in finished(folder.listing()) if found not in tried]:
        tried.add(newest := candidates[-1])
        try:
            return newest, _download(folder, newest, parent)
        except (DamagedRecord, NotFound) as error:
            notice(f"warning: the checkpoint at step {newest.step} was skipped: {error}")
    raise UserError(
        f"{folder.url} holds no {'undamaged' if tried else 'finished'} checkpoint of a runyard run."
    )


def _download(folder: RemoteFolder, source: RemoteCheckpoint, parent: Path) -> Checkpoint:
    # The bucket may be open to this user alone, so each user of a cache has a private copy.
    checkpoint = Checkpoint(parent / source.name.replace("/", f"{os.getuid():08x}-"), source.step)
    if checkpoint.path.exists():
        if checkpoint.damage() is None:
            return checkpoint
        shutil.rmtree(checkpoint.path, ignore_errors=True)
    manifest = folder.manifest(source)
    size = format_size(sum(file.size for file in manifest.files.values()))
    notice(f"downloading the checkpoint at step {source.step} from {folder.url} ({size})")
    with _draft(checkpoint.path) as draft:
        restrict(draft, "owner")
        for name in manifest.files:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            storage.download(folder.at(source.name, name), draft / name)
            sync(draft / name)
        records.write(draft / MANIFEST, manifest)
        if damage := Checkpoint(draft, source.step).damage():
            raise DamagedRecord(damage.replace(str(draft), folder.at(source.name)))
        claim_folder(draft, checkpoint.path)
    return checkpoint


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    draft = temporary_name(path)
    try:
        draft.mkdir(parents=True)
        yield draft
    except OSError as error:
        raise RunyardError(f"could not download into {path.parent}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)

"""What one writer does to a `model_dir`. Each step can be repeated after a failure."""

import contextlib
import math
from pathlib import Path

import msgspec

from runyard.base import storage
from runyard.base.places import is_url
from runyard.base.readers import readers_of, restrict
from runyard.base.storage import NotFound, StorageError
from runyard.store import metrics, records
from runyard.store.checkpoints import MANIFEST, Checkpoint
from runyard.store.privacy import secret_check
from runyard.store.records import DamagedRecord
from runyard.store.remote import claims
from runyard.store.remote.folder import METRICS, RECORD, TRAINING, RemoteCheckpoint, RemoteFolder, finished
from runyard.store.run import Attempt


class Writer:
    def __init__(self, folder: RemoteFolder, attempt: Attempt) -> None:
        self.folder = folder
        self.attempt = attempt
        self.name = claims.claim(folder, attempt)
        if not is_url(folder.url):
            (own := Path(folder.at(self.name))).mkdir(exist_ok=True)
            restrict(own, readers_of(attempt.run.path, own))

    def ensure_newest(self) -> None:
        self.attempt.ensure_newest()
        claims.ensure_newest(self.folder, self.name)

    def put_records(self) -> None:
        self.ensure_newest()
        run = self.attempt.run
        contents = {
            RECORD: records.encode(run.record()),
            METRICS: msgspec.json.Encoder().encode_lines(metrics.counted_rows(run)),
        }
        if training := self.attempt.training():
            contents[TRAINING] = records.encode(training)
        check = secret_check([run])
        for name, content in contents.items():
            check.text(content.decode(), str(run.path / name))
        check.refuse_any("the upload stopped")
        for name, content in contents.items():
            storage.write(self.folder.at(self.name, name), content)

    def put_checkpoint(self, checkpoint: Checkpoint) -> None:
        target = self.folder.at(RemoteCheckpoint(self.name, checkpoint.step).name)
        expected = {name: stored.size for name, stored in checkpoint.manifest().files.items()}
        self.ensure_newest()
        check = secret_check([self.attempt.run])
        for name in (*expected, MANIFEST):
            check.file(checkpoint.path / name, f"{checkpoint.path.name}/{name}")
        check.refuse_any("the upload stopped")
        arrived = storage.sizes(target)
        for name, size in expected.items():
            if arrived.get(name) != size:  # files arrive whole, so a retry need not send them again
                storage.upload(checkpoint.path / name, f"{target}/{name}")
        self.put_records()
        arrived = storage.sizes(target)
        if wrong := [name for name, size in expected.items() if arrived.get(name) != size]:
            raise StorageError(f"{target}/{wrong[0]} did not arrive whole.")
        storage.upload(checkpoint.path / MANIFEST, f"{target}/{MANIFEST}")

    def prune(self, keep: int) -> None:
        """Leave the last `keep` checkpoints and the best, once this writer has finished one."""
        listing = self.folder.listing()
        self.ensure_newest()  # after the listing, so that nothing of a newer writer can be in it
        counted: list[RemoteCheckpoint] = []
        for checkpoint in reversed(finished(listing)):
            if not counted or checkpoint.step < counted[-1].step:  # otherwise a later writer redid it
                counted.append(checkpoint)
        if not counted or counted[0].writer != self.name:
            return
        score, best = min((self._score(checkpoint), checkpoint) for checkpoint in counted)
        kept = set(counted[: max(keep, 1)]) | ({best} if score < math.inf else set())
        for checkpoint in listing.keys() - kept:
            # The manifest first, so that no half checkpoint counts; then from the deepest folder outwards.
            for name in sorted(listing[checkpoint], key=lambda name: (name != MANIFEST, -name.count("/"))):
                storage.remove(self.folder.at(checkpoint.name, name))

    def _score(self, checkpoint: RemoteCheckpoint) -> float:
        with contextlib.suppress(DamagedRecord, NotFound):
            if (score := self.folder.manifest(checkpoint).score) is not None:
                return score
        return math.inf

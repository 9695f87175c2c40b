"""The layout of a `model_dir`. docs/storage.md describes it.

Buckets have no rename or create-if-absent to rely on. So each writer keeps to a folder of its own, and a
checkpoint counts once its manifest, which is written last, is there.
"""

import os
import re
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from runyard.base import storage
from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.store.checkpoints import MANIFEST, Manifest
from runyard.store.records import FORMAT, DamagedRecord

RECORD, TRAINING, METRICS = "run.json", "training.json", "metrics.jsonl"

_WRITER = r"(writer-\d{6}-[0-9a-f]+)"

T = TypeVar("T")


def generation(writer: str) -> int:
    """1 for the first writer, and one more for each that took over."""
    return int(writer.split("-")[1])


def new_writer(number: int) -> str:
    return f"writer-{number:06}-{os.urandom(6).hex()}"


@dataclass(frozen=True, order=True)
class RemoteCheckpoint:
    writer: str
    step: int

    @property
    def name(self) -> str:
        return f"{self.writer}/step-{self.step:08}"


Listing = dict[RemoteCheckpoint, dict[str, int]]
"""The size of each file of each checkpoint, finished or not."""


class RemoteFolder:
    def __init__(self, url: str) -> None:
        if storage.is_web(url):
            raise UserError(
                f"a run can be kept in gs://, s3:// or a local folder, not at {storage.shown(url)}."
            )
        self.url = url.rstrip("/") if is_url(url) else os.path.abspath(url)

    def at(self, *names: str) -> str:
        return "/".join((self.url, *names))

    def claim_of(self, writer: str) -> str:
        return self.at("claims", f"{writer}.json")

    def writers(self) -> list[str]:
        """Oldest first."""
        matches = (re.fullmatch(rf"{_WRITER}\.json", name) for name in storage.sizes(self.at("claims")))
        return sorted(match[1] for match in matches if match)

    def listing(self) -> Listing:
        found: Listing = {}
        for name, size in storage.sizes(self.url).items():
            if match := re.fullmatch(rf"{_WRITER}/step-(\d+)/(.+)", name):
                found.setdefault(RemoteCheckpoint(match[1], int(match[2])), {})[match[3]] = size
        return found

    def read(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(storage.read(self.at(name)), type=kind)
        except msgspec.DecodeError as error:
            raise DamagedRecord(f"{self.at(name)} is damaged: {error}") from None

    def manifest(self, checkpoint: RemoteCheckpoint) -> Manifest:
        manifest = self.read(f"{checkpoint.name}/{MANIFEST}", Manifest)
        if manifest.format > FORMAT:
            raise UserError(f"{self.url} was written by a newer runyard; upgrade to read it.")
        if manifest.step != checkpoint.step or any(
            {"", ".."} & set(name.split("/")) for name in manifest.files
        ):
            raise DamagedRecord(f"{self.at(checkpoint.name, MANIFEST)} does not describe its folder.")
        return manifest


def finished(listing: Listing) -> list[RemoteCheckpoint]:
    """The checkpoints with a manifest. The last is the newest: a later writer outranks a higher step."""
    return sorted(checkpoint for checkpoint, files in listing.items() if MANIFEST in files)

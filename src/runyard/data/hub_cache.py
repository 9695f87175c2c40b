"""Checks the files in a Hugging Face cache, whoever downloaded them, against the hashes that name them."""

import contextlib
import functools
import hashlib
import re
from pathlib import Path
from typing import NamedTuple, Self

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import file_digest
from runyard.base.places import SEAL, cache_dir
from runyard.data.cache import cache_folder, entry_name
from runyard.data.seals import is_intact, seal_beside, stamp_of, write_known_seal

_SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(?=/|$)")
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Snapshot(NamedTuple):
    """The folder with one commit of a model."""

    folder: Path
    repository: str
    commit: str

    @classmethod
    def around(cls, path: str | Path) -> Self | None:
        found = _SNAPSHOT.match(str(path))
        return cls(Path(found[0]), found["name"].replace("--", "/"), found["commit"]) if found else None

    def is_main(self) -> bool:
        """As far as the cache has heard."""
        reference = self.folder.parents[1] / "refs" / "main"
        return reference.is_file() and reference.read_bytes().strip() == self.commit.encode()


def ensure_sound(file: Path, *, is_ours: bool = False) -> None:
    """Download a damaged file again. `is_ours` marks it as runyard's own download, which `gc` may delete."""
    if _is_sound(file, is_ours) or (snapshot := Snapshot.around(file)) is None:
        return
    import huggingface_hub

    name = str(file.relative_to(snapshot.folder))
    damage = f"{name} of {snapshot.repository} is damaged in {snapshot.folder.parents[2]}"
    notice(f"warning: {damage}, so it is downloaded again.")
    download = functools.partial(
        huggingface_hub.hf_hub_download,
        snapshot.repository,
        name,
        revision=snapshot.commit,
        cache_dir=snapshot.folder.parents[2],
    )
    damaged = stamp_of(file)
    try:
        download(force_download=True)
        if stamp_of(file) == damaged:  # older clients fetch the blob, and leave a file that is no link to it
            file.unlink()
            download()
    except Exception as error:  # the client's errors share no base
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"{damage}, and could not be downloaded again: {reason} "
            f"Try again where Hugging Face can be reached, or put a sound copy at {_blob_of(file)}."
        ) from None
    if not _is_sound(file, is_ours, is_new=True):
        raise UserError(
            f"{damage}, and a new download does not have its checksum either. "
            "If HF_ENDPOINT names a mirror, its copy may be damaged."
        )


def _is_sound(file: Path, is_ours: bool, *, is_new: bool = False) -> bool:
    blob = _blob_of(file)
    seal = seal_beside(blob)
    if not (is_ours or seal.exists()):  # another program's cache gets no files of ours
        seal = cache_dir().resolve() / "huggingface" / f".{entry_name(str(blob), 'all')}{SEAL}"
    if is_intact(seal, quiet=True):
        return True
    stamp, sha256 = stamp_of(blob), file_digest(blob)
    if _HASH.fullmatch(blob.name):
        if not _suits_its_name(blob, sha256):
            return False
    elif seal.exists() and not is_new:  # a cache without links keeps no hash, so its first reading counts
        return False
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        cache_folder("huggingface")
        write_known_seal(seal, {blob: (sha256, stamp)})
    return True


def _blob_of(file: Path) -> Path:
    """One link only, since the blob may in turn be a link into a store that names files otherwise."""
    target = file.parent / file.readlink() if file.is_symlink() else file
    return target.parent.resolve() / target.name


def _suits_its_name(blob: Path, sha256: str) -> bool:
    """A large file is named by its SHA-256, and a small one as git names it."""
    if len(blob.name) == len(sha256):
        return blob.name == sha256
    as_git = hashlib.sha1(b"blob %d\0" % blob.stat().st_size, usedforsecurity=False)
    with blob.open("rb") as file:
        return blob.name == hashlib.file_digest(file, lambda: as_git).hexdigest()

"""The members of zip and tar files, read in place. WebDataset's shards are tar files."""

import functools
import io
import shutil
import tarfile
import zipfile
from pathlib import Path
from typing import IO

from runyard.base.errors import UserError
from runyard.base.files import file_stamp
from runyard.data.cache import cached_folder, readers_in_cache
from runyard.data.formats.files import open_data
from runyard.data.seals import stamp_of

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")


class _Zip:
    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path)
        self.sizes = {member.filename: member.file_size for member in self._archive.infolist()}

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name)


class _Tar:
    def __init__(self, path: Path) -> None:
        self._path = path if path.suffix.lower() == ".tar" else _unpacked(path)
        with self._path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = {member.name: member for member in archive if member.isreg() or member.islnk()}
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # `tarfile` stops there in silence
                raise tarfile.ReadError
        # `tar` stores a file's second name as a link to its first.
        held = {name: members[each.linkname] if each.islnk() else each for name, each in members.items()}
        self.sizes = {name: member.size for name, member in held.items()}
        self._offsets = {name: member.offset_data for name, member in held.items()}

    def open(self, name: str) -> IO[bytes]:
        with self._path.open("rb") as file:
            file.seek(self._offsets[name])
            return io.BytesIO(file.read(self.sizes[name]))


def archive_at(path: Path) -> _Zip | _Tar:
    return _open(path, file_stamp(path))


@functools.lru_cache(maxsize=16)
def _open(path: Path, _stamp: tuple[int, int]) -> _Zip | _Tar:
    """Kept open, since opening one reads its whole list of members."""
    kind = "zip" if path.suffix.lower() == ".zip" else "tar"
    try:
        return _Zip(path) if kind == "zip" else _Tar(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, tarfile.TarError, NotImplementedError, ValueError, KeyError):
        raise UserError(f"{path} is cut off or damaged, or is not a {kind} file.") from None


def _unpacked(path: Path) -> Path:
    """In a gzip stream, reaching a member would mean unpacking all that comes before it."""

    def unpack(draft: Path) -> None:
        with open_data(path) as source, (draft / "tar").open("wb") as target:
            shutil.copyfileobj(source, target)

    key = ascii(("tar", path.resolve(), stamp_of(path)))
    return cached_folder("images", key, unpack, str(path), readers_in_cache([path])) / "tar"

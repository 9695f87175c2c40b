"""Writes that survive a crash, and claims that work on NFS without locks."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.readers import Readers, create_for


def temporary_name(path: Path) -> Path:
    """A hidden sibling of `path` that no other process will pick."""
    return path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.tmp")


def is_temporary_name(name: str) -> bool:
    return re.fullmatch(r"\..+\.[0-9a-f]{12}\.tmp", name) is not None


def sync(path: str | Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync folders
            raise
    finally:
        os.close(descriptor)


def revalidate(*folders: str | Path) -> None:
    """NFS remembers for up to a minute that a file was missing, unless its folder is opened again."""
    for folder in folders:
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))


@contextlib.contextmanager
def replacing(path: Path, readers: Readers = "all") -> Iterator[Path]:
    """Yield a temporary path to write, which then takes the place of `path` whole or not at all."""
    draft = temporary_name(path)
    try:
        if readers != "all":
            create_for(draft, readers)
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes, readers: Readers = "all") -> None:
    with replacing(path, readers) as draft:
        draft.write_bytes(content)


def claim_file(path: Path, content: bytes) -> bool:
    """Create `path`, whole, unless it exists. Of several processes that try, one gets True."""
    draft = temporary_name(path)
    try:
        draft.write_bytes(content)
        sync(draft)
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
        # NFS can report a failure for a link that it made, so the link count decides.
        return draft.stat().st_nlink == 2
    finally:
        draft.unlink(missing_ok=True)


def claim_folder(draft: Path, path: Path) -> bool:
    """Rename the non-empty folder `draft` to `path`. If `path` is taken, remove `draft` and return False."""
    try:
        draft.rename(path)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
        shutil.rmtree(draft)
        return False
    sync(path.parent)
    return True


def mount_points() -> list[Path]:
    """Bind mounts too, which share their device with the folder around them. Only Linux lists them here."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return []
    points = (line.split(b" ")[4].decode("unicode_escape").encode("latin-1") for line in lines)
    return [Path(os.fsdecode(point)) for point in points]


def check_holds_no_mount(folder: Path) -> None:
    """Removing it would empty whatever is mounted there."""
    real = f"{os.path.realpath(folder)}/"
    for point in mount_points():
        if f"{point}/".startswith(real):
            raise UserError(f"{folder} was not removed, since something is mounted at {point}. Unmount it.")


def remove_tree(path: Path) -> None:
    """Remove a folder so that no reader sees half of it. Links are removed, never followed."""
    if path.is_symlink():
        path.unlink()
        return
    check_holds_no_mount(path)
    doomed = temporary_name(path)
    try:
        path.rename(doomed)
    except FileNotFoundError:
        return
    try:
        shutil.rmtree(doomed)
    except PermissionError:  # a job may have left read-only folders
        for folder, children, _ in os.walk(doomed):
            for child in (Path(folder, name) for name in children):
                if not child.is_symlink():
                    child.chmod(0o700)
        shutil.rmtree(doomed)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Share the bytes of a file that is never rewritten, or copy them where hard links fail."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> tuple[int, int]:
    """Size and modification time, which change when the file does; zeros if it cannot be seen."""
    try:
        status = path.stat()
    except OSError:
        return (0, 0)
    return (status.st_size, status.st_mtime_ns)


def walk_files(folder: Path) -> Iterator[Path]:
    """Everything below `folder` that is not a folder, in a fixed order. Links are not followed."""
    for parent, folders, files in os.walk(folder):
        folders.sort()
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in sorted(files + links):
            yield Path(parent, name)

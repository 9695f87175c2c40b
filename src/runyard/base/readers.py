"""Who may read a file, so that a copy of it is open to no one else."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

Readers = Literal["all", "owner"] | int
"""A number is a group's: its members and the owner."""

_ACL = "system.posix_acl_access"
_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP = 0x02, 0x04, 0x08
_READ, _ENTER = 0o4, 0o1


def narrowest(readers: Iterable[Readers]) -> Readers:
    """Those who are among each. Who is in two groups at once cannot be said in a file's mode."""
    limits = set(readers) - {"all"}
    return "owner" if len(limits) > 1 else next(iter(limits), "all")


def covers(wider: Readers, narrower: Readers) -> bool:
    return narrowest([wider, narrower]) == narrower


def own_readers(path: Path) -> Readers:
    """By its own permissions, whatever the folders above it allow."""
    return _allowed(path, _READ | _ENTER if os.path.isdir(path) else _READ)


def readers_of(path: Path, copy: Path) -> Readers:
    """Who can reach `path` and read it. A folder that is above `copy` too guards both, and does not count."""
    path = Path(os.path.realpath(path))
    return narrowest([own_readers(path), _who_enters(path.parent, copy)])


def readers_of_all(paths: Iterable[Path], copy: Path) -> Readers:
    """Like `readers_of` for each, but the folders of a large data set are looked at once."""
    folders: dict[Path, Readers] = {}
    readers: Readers = "all"
    for path in paths:
        if path.is_symlink():
            path = Path(os.path.realpath(path))
        if path.parent not in folders:
            folders[path.parent] = _who_enters(path.parent, copy)
        readers = narrowest([readers, folders[path.parent], own_readers(path)])
        if readers == "owner":
            break
    return readers


def is_reachable(path: Path) -> bool:
    """Whether anyone else may get to it. `readers_of` leaves out those whom an ACL names."""
    path = Path(os.path.realpath(path))
    return all(one.stat().st_mode & 0o011 for one in path.parents) and bool(path.stat().st_mode & 0o055)


def restrict(path: Path, readers: Readers) -> None:
    """Take from a file or folder of one's own the permissions of everyone else. None is ever added."""
    if readers == "all":
        return
    status = path.stat()
    closed = 0o077
    if readers != "owner":
        with contextlib.suppress(OSError):  # one cannot give a file to a group that one is not in
            if status.st_gid != readers:
                os.chown(path, -1, readers)
            if _acl(path):  # inherited from its folder, and may name others
                os.removexattr(path, _ACL)
            closed = 0o007
    if status.st_mode & closed:
        path.chmod(stat.S_IMODE(status.st_mode) & ~closed)


def create_for(path: Path, readers: Readers, mode: int = 0o666) -> None:
    """Make an empty file. Whoever opens one keeps access, so it is never more open than it ends up."""
    flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
    os.close(os.open(path, flags, mode if readers == "all" else mode & 0o700))
    if isinstance(readers, int):
        with contextlib.suppress(OSError):
            os.chown(path, -1, readers)
            if _acl(path):
                os.removexattr(path, _ACL)
            path.chmod(mode & 0o750)


def _who_enters(folder: Path, copy: Path) -> Readers:
    folder, above_copy = Path(os.path.realpath(folder)), Path(os.path.realpath(copy)).parents
    return narrowest(_allowed(one, _ENTER) for one in (folder, *folder.parents) if one not in above_copy)


def _allowed(path: Path, needed: int) -> Readers:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return "all"  # there is nothing to give away
    except OSError:
        return "owner"
    group, others = status.st_mode >> 3 & needed, status.st_mode & needed
    for tag, permissions in _acl(path):  # with an ACL, the mode's group bits are only an upper limit
        if tag == _ACL_OWNING_GROUP:
            group &= permissions
        elif tag in (_ACL_USER, _ACL_GROUP) and permissions & needed != needed:
            return "owner"
    if group != needed:
        return "owner"
    return "all" if others == needed else status.st_gid


def _acl(path: Path) -> list[tuple[int, int]]:
    try:
        entries = os.getxattr(path, _ACL)[4:]
    except (OSError, AttributeError):  # it has none, or this is not Linux
        return []
    return [(tag, permissions) for tag, permissions, _ in struct.iter_unpack("<HHI", entries)]

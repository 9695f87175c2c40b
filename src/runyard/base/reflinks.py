"""Copies that take no space, where the file system has them."""

import ctypes
import fcntl
import os
import shutil
import sys
from pathlib import Path

_FICLONE = 0x40049409


def clone_or_copy(original: str | Path, copy: str | Path) -> None:
    if not clone(Path(original), Path(copy)):
        shutil.copy2(original, copy)


def clone(original: Path, copy: Path) -> bool:
    """Share the bytes until either file is written, as APFS, Btrfs and XFS can."""
    if sys.platform == "darwin":
        return bool(ctypes.CDLL(None).clonefile(os.fsencode(original), os.fsencode(copy), 0) == 0)
    copy.touch(mode=0o600)
    try:
        with original.open("rb") as source, copy.open("wb") as target:
            fcntl.ioctl(target, _FICLONE, source.fileno())
    except OSError:
        copy.unlink()
        return False
    shutil.copystat(original, copy)
    return True

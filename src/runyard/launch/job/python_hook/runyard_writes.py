"""Where originals are behind read-only links, gives a file that Python writes a copy in the link's place.

The kernel keeps the originals safe. This only spares the job the error, and it runs in any version of Python.
"""

from __future__ import annotations

import functools
import os
import sys

from runyard_imports import after_import

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any

_MAX_LINKS = 40


def _attached_link(path: str) -> str | None:
    """The attached link that `path` ends in, if it does."""
    state = os.environ.get("RUNYARD_PROJECT_ATTACHMENTS")
    for _ in range(_MAX_LINKS):
        if not state or not os.path.islink(path):
            break
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        target = os.readlink(path)
        if path.startswith(os.path.dirname(state) + os.sep) and target in _read_only_targets(state):
            return path if os.path.isfile(path) else None
        path = os.path.join(os.path.dirname(path), target)
    return None


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _read_only_targets(state: str) -> set[str]:
    import json

    with open(state, encoding="utf-8") as file:
        return set(json.load(file)["read_only"])


def _make_own(path: Any, *, keeps_content: bool) -> None:
    link = _attached_link(os.fsdecode(path)) if isinstance(path, (str, bytes, os.PathLike)) else None
    if link is None:
        return
    import shutil

    draft = f"{link}.{os.getpid()}.tmp"
    os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    if keeps_content:
        shutil.copyfile(link, draft)
    shutil.copymode(link, draft)
    if os.path.islink(link):  # unless another rank was quicker
        os.replace(draft, link)
    else:
        os.remove(draft)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_EXCL:
        _make_own(arguments[0], keeps_content=not arguments[2] & os.O_TRUNC)


def _patch_torch(module: Any) -> None:
    """Its writer is in C++, and raises no event."""
    save = module.save

    @functools.wraps(save)
    def save_own(obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
        _make_own(f, keeps_content=False)
        try:
            return save(obj, f, *arguments, **options)
        except RuntimeError as error:  # which does not name the file
            if isinstance(f, (str, os.PathLike)) and "strerror" in str(error):
                raise RuntimeError(f"{error}: {os.fspath(f)!r}") from None
            raise

    module.save = save_own


def install() -> None:
    if hasattr(sys, "addaudithook"):
        sys.addaudithook(_on_event)
    after_import("torch.serialization", _patch_torch)

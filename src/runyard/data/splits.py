"""Keeps training, validation and test data apart where one setting's folder or glob holds another's files."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from runyard.base.console import notice_once
from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.base.units import count
from runyard.data.files import find_files

T = TypeVar("T")

Settings = Mapping[str, Sequence[str]]
"""The patterns of each split's setting, the training data's first."""

_TRAINED: ContextVar[tuple[Settings, float] | None] = ContextVar("trained", default=None)


def split_settings(patterns_of: Callable[[str], Sequence[str]]) -> Settings:
    return {f"data.{split}": patterns_of(split) for split in ("train", "valid", "test")}


def files_of_split(key: str, settings: Settings) -> list[Path]:
    files = items_of_split(key, settings, find_files, same_file)
    if (trained := _TRAINED.get()) is not None and key in ("data.valid", "data.test"):
        _refuse_trained(key, files, *trained)
    return files


@contextlib.contextmanager
def after_training(settings: Settings, began: float) -> Iterator[None]:
    """Within it, no split may take a part of what a run with these settings has trained on."""
    token = _TRAINED.set((settings, began))
    try:
        yield
    finally:
        _TRAINED.reset(token)


def _refuse_trained(key: str, files: list[Path], settings: Settings, began: float) -> None:
    """Naming all of the training data is deliberate, and a file that came later was not among it."""
    trained: set[Hashable] = set()
    if not any(map(is_url, settings["data.train"])):
        with contextlib.suppress(UserError):  # an evaluation needs no training data
            trained = set(map(same_file, files_of_split("data.train", settings)))
    seen = [file for file in files if same_file(file) in trained and file.stat().st_mtime < began]
    if seen and set(map(same_file, files)) != trained:
        raise UserError(
            f"{key} names {seen[0]}, which the run was trained on as a part of data.train. "
            f"Fork the run with that {key}, which leaves the file out of training."
        )


def same_file(path: Path) -> Hashable:
    """Equal for one file under any name or link."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def items_of_split(
    key: str,
    settings: Settings,
    find: Callable[[str, Sequence[str]], Iterable[T]],
    identity: Callable[[T], Hashable],
) -> list[T]:
    """What `key` names, without what belongs to another split.

    What two settings share belongs to the one that lies wholly within the other, or else to the later one.
    """
    kept = list(find(key, settings[key]))
    if not (others := [other for other in settings if other != key and _may_share(settings, key, other)]):
        return kept
    identities = {item: identity(item) for item in kept}
    own, order = set(identities.values()), list(settings)
    for other in others:
        theirs: set[Hashable] = set()
        with contextlib.suppress(UserError):  # an evaluation needs no training data; a run reports it
            theirs = set(map(identity, find(other, settings[other])))
        is_later = order.index(other) > order.index(key)
        shared = [item for item in kept if identities[item] in theirs]
        if shared and own == theirs and key == order[0]:
            notice_once(
                f"warning: {other} is the same as {key}, so the model is scored on its training data."
            )
        elif shared and (theirs < own or (is_later and not own <= theirs)):
            more = f" and {count(len(shared) - 1, 'other file')}" if len(shared) > 1 else ""
            notice_once(f"note: {key} leaves out {shared[0]}{more}, which {other} names.")
            kept = [item for item in kept if identities[item] not in theirs]
    if own and not kept:
        raise UserError(
            f"{key} has no file of its own: all its files are also in {' and '.join(others)}. "
            "Give each split different files."
        )
    return kept


def _may_share(settings: Settings, key: str, other: str) -> bool:
    """A local file is at no URL, so nothing is downloaded only to be compared with one."""
    return bool({*map(is_url, settings[key])} & {*map(is_url, settings[other])})

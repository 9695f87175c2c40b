"""Keeps apart the values of a job's several trainings, so that none takes another's name and step.

A track is one run of a library, or else one process. A track that repeats a name after the other has ended
continues its steps. One that repeats a name while the other is under way puts its label in front.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import threading
import zlib
from collections.abc import Collection
from typing import NamedTuple

from .inbox import FOLDER

CAPTURED = os.path.join(os.environ["RUNYARD_ATTEMPT"], "metrics-captured.jsonl")
_MOST_LOCKS = 1000  # each slows the next; processes that clash do so in their first names


class _Series(NamedTuple):
    """Where one name stands. `first` and `last` are the script's own steps."""

    track: Track | None  # None for another process's
    first: int
    last: int
    offset: int


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.series: dict[str, _Series] = {}
        self.highest = -1
        self.labels: set[str] = set()
        self._names: dict[str, str] = {}
        self._prefix = ""
        self._locks: int | None = None

    def name_for(self, name: str) -> str:
        """The name, unless a process that is still alive reports it too."""
        if name not in self._names:
            if self._locks is None:
                self._locks = os.open(os.path.join(FOLDER, "metric-names"), os.O_WRONLY | os.O_CREAT, 0o600)
                self._read_earlier()
            others = (f"process{number}/" for number in itertools.count(2))
            while len(self._names) < _MOST_LOCKS and not _can_lock(self._locks, self._prefix + name):
                self._prefix = next(others)
            self._names[name] = self._prefix + name
        return self._names[name]

    def _read_earlier(self) -> None:
        """Only a program that starts at an earlier one's first step begins anew. A later start resumes it."""
        with contextlib.suppress(FileNotFoundError), open(CAPTURED, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, KeyError):
                    row = json.loads(line)
                    self.highest = max(self.highest, row["step"])
                    for name in row.keys() - self.series.keys():
                        self.series[name] = _Series(None, row["step"], row["step"], 0)


def _can_lock(file: int, name: str) -> bool:
    """One byte stands for each name, and the system frees it when the process ends."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(ascii(name).encode()))
    except OSError as error:
        return not isinstance(error, (BlockingIOError, PermissionError))
    return True


_process = _Process()
os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]


class Track:
    _count = itertools.count()

    def __init__(self, title: object = None, *, is_nested: bool = False) -> None:
        """`title` is what the script called this run, if anything."""
        self.is_open = True
        self.offset = 0  # of the names that it has yet to report
        self._title, self._number = title, next(self._count)
        self._names: dict[str, str] = {}
        self._lap = 0  # the offset of the last name whose steps began again
        self.label = self._new_label() if is_nested else ""

    def place(self, names: Collection[str], step: int) -> dict[str, tuple[str, int]]:
        """The name and step under which each is stored."""
        with _process.lock:
            stored = self._stored_names(names)
            earlier = [_process.series.get(name) for name in stored.values()]
            if any(
                one and one.track is not self and step + self.offset <= one.last + one.offset
                for one in earlier
            ):
                self.offset = _process.highest + 1 - step
            places = {name: (own, self._step_of(own, step)) for name, own in stored.items()}
            _process.highest = max([_process.highest, *(at for _, at in places.values())])
            return places

    def labelled(self, name: str) -> str:
        return f"{self.label}/{name}" if self.label else name

    def _stored_names(self, names: Collection[str]) -> dict[str, str]:
        new = [name for name in names if name not in self._names]
        if not self.label and any(map(self._is_taken, new)):
            self.label = self._new_label()
        self._names.update({name: self.labelled(name) for name in new})
        return {name: _process.name_for(self._names[name]) for name in names}

    def _is_taken(self, name: str) -> bool:
        series = _process.series.get(_process.name_for(name))
        return bool(series and series.track and series.track.is_open)

    def _new_label(self) -> str:
        label = str(self._title or f"run{self._number}")
        label += f"-{self._number}" * (label in _process.labels)
        _process.labels.add(label)
        return label

    def _step_of(self, name: str, step: int) -> int:
        """Steps that begin again, as in a loop over folds, run on. A part that is redone replaces itself."""
        series = _process.series.get(name)
        if series is None or series.track is not self:
            first, offset = step, self.offset
        elif step <= series.first < series.last:
            if step + self._lap <= series.last + series.offset:
                self._lap = _process.highest + 1 - step
            first, offset = step, self._lap
        else:
            first, offset = series.first, series.offset
        _process.series[name] = _Series(self, first, step, offset)
        return step + offset


OWN_TRACK = Track()  # for the libraries that have no runs

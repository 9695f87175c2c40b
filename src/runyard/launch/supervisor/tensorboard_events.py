"""Reads the TensorBoard event files that a job writes in ways that the hook does not see."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from runyard.base.files import file_stamp
from runyard.store.metrics import MetricsWriter
from runyard.store.run import Attempt
from runyard.store.run_files import WorkFolder
from runyard.store.samples import SampleWriter
from runyard.store.sources import EVENTS

_SPLITS = ("train", "validation", "valid", "val", "eval", "test")
_NEVER_LOGS = {".git", "__pycache__", "site-packages", "node_modules"}


def open_event_files(processes: Iterable[psutil.Process]) -> list[Path]:
    """Finds those that a program in any language is writing outside its run's folder."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            written = (file.path for file in process.open_files() if getattr(file, "mode", "r") != "r")
            found += [Path(path) for path in written if "tfevents" in os.path.basename(path)]
    return found


class EventFiles:
    def __init__(self, attempt: Attempt, samples: SampleWriter) -> None:
        self._attempt, self._samples = attempt, samples
        self._older = {
            path: file_stamp(path)[0] for path in self._own_files()
        }  # lent, or an earlier attempt's
        self._offsets: dict[Path, int] = {}
        self._covered: set[str] = set()
        self._folders: dict[str, Path] = {}  # where each tag was first written
        self._text_tags: set[str] = set()
        self._writer: MetricsWriter | None = None

    def cover(self, name: str) -> None:
        """The hook records what goes into the files of this name."""
        self._covered.add(name)

    def add(self, path: Path) -> None:
        path = Path(os.path.realpath(path))
        self._offsets.setdefault(path, self._older.get(path, 0))

    def find(self, opened: list[Path]) -> None:
        for path in (*self._own_files(), *opened):
            self.add(path)

    def sizes(self) -> dict[Path, int]:
        return {path: file_stamp(path)[0] for path in self._offsets if path.name not in self._covered}

    def read(self, sizes: dict[Path, int]) -> None:
        for path, size in sizes.items():
            if size > self._offsets[path] and path.name not in self._covered:
                with contextlib.suppress(OSError):
                    self._read(path, size)

    def close(self) -> None:
        if self._writer is not None:
            with contextlib.suppress(OSError):
                self._writer.close()

    def _read(self, path: Path, size: int) -> None:
        from runyard.launch.supervisor.event_records import read_values

        for values, offset in read_values(path, self._offsets[path], size, self._text_tags):
            self._offsets[path], rows = offset, []
            for step, tag, value in values:
                if tag == "step":
                    continue
                name = self._name_of(tag, path.parent)
                if isinstance(value, float):
                    rows.append({"step": step, name: value})
                else:
                    self._samples.write(step, name, value)
            if rows:
                self._writer = self._writer or MetricsWriter(self._attempt, EVENTS, "event file")
                self._writer.write_rows(rows)

    def _name_of(self, tag: str, folder: Path) -> str:
        """Keras and others write one tag into a folder for each split, or each fold."""
        is_repeat = self._folders.setdefault(tag, folder) != folder
        tag = tag.removesuffix("/text_summary")
        lacks_split = "/" not in tag and set(_SPLITS).isdisjoint(tag.lower().replace("_", " ").split())
        return f"{folder.name}/{tag}" if is_repeat or (folder.name in _SPLITS and lacks_split) else tag

    def _own_files(self) -> Iterator[Path]:
        work = WorkFolder(self._attempt.run.path)
        for top in (work.output, work.top):
            for parent, folders, names in os.walk(os.path.realpath(top)):
                folders[:] = sorted(set(folders) - _NEVER_LOGS)
                paths = (Path(parent, name) for name in sorted(names) if "tfevents" in name)
                yield from (path for path in paths if not path.is_symlink() and path.is_file())

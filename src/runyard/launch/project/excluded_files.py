"""Lends a working folder what its snapshot leaves out, as copies where a job might overwrite, else links."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from runyard.base.files import file_stamp
from runyard.spec.secret_files import is_secret_file, redact
from runyard.spec.secrets import Secrets
from runyard.store.home import MARKER

COPY_BUDGET = 32 << 20
WEIGHTS_COPY_BUDGET = 1 << 30
MAX_ENTRIES = 2000  # a left-out folder with more is linked whole
MAX_INNER_FILES = 500  # and so is a folder inside it that has more than this in all
MAX_NEIGHBOURS = 300

_WEIGHTS = re.compile(r".*\.(?:pt|pth|ckpt|safetensors|keras)|.*model.*\.bin")


class ExcludedFiles:
    def __init__(self, mirror_of: Callable[[Path], Path], secrets: Secrets) -> None:
        self.links: list[Path] = []
        self.copies: list[Path] = []
        self.folders: list[Path] = []
        self._files: list[Path] = []
        self._mirror_of = mirror_of
        self._secrets = secrets

    def link(self, source: Path) -> None:
        if self._make_room(source):
            self._mirror_of(source).symlink_to(source)
            self.links.append(self._mirror_of(source))

    def mirror(self, source: Path, *, is_inner: bool = False) -> None:
        """A folder becomes a real one, so that what the job adds to it is the run's own."""
        if source.is_symlink() or not (source.is_file() or source.is_dir()) or not os.access(source, os.R_OK):
            self.link(source)
        elif source.is_file():
            self._files.append(source)
        elif (
            _exceeds(_below(source), MAX_INNER_FILES) if is_inner else _exceeds(source.iterdir(), MAX_ENTRIES)
        ):
            self.link(source)
        else:
            self._make_folder(self._mirror_of(source))
            for entry in sorted(source.iterdir()):
                if not os.path.exists(entry / MARKER):
                    self.mirror(entry, is_inner=True)

    def link_neighbours(self, folder: Path, named: list[str], home: Path) -> None:
        """What a folder above the project holds; of a crowded one, only `data` and what the job names."""
        names = []
        with contextlib.suppress(OSError):
            names = [entry.name for entry in itertools.islice(os.scandir(folder), MAX_NEIGHBOURS + 1)]
        if not 0 < len(names) <= MAX_NEIGHBOURS:
            inside = [
                Path(path).relative_to(folder).parts for path in named if Path(path).is_relative_to(folder)
            ]
            names = ["data", "datasets", *(parts[0] for parts in inside if parts)]
        for name in names:
            if name.isprintable() and folder / name != home:
                self.link(folder / name)

    def place_files(self) -> None:
        """Call last: the smallest of all that `mirror` found are copied."""
        budgets = {False: COPY_BUDGET, True: WEIGHTS_COPY_BUDGET}
        for size, source in sorted((file_stamp(path)[0], path) for path in self._files):
            is_weights = _WEIGHTS.fullmatch(source.name) is not None
            if size > budgets[is_weights] or (not is_weights and self._holds_secret(source, size)):
                self.link(source)
            elif self._make_room(source):
                budgets[is_weights] -= size
                self.copies.append(Path(shutil.copy2(source, self._mirror_of(source))))

    def _holds_secret(self, source: Path, size: int) -> bool:
        text = source.read_bytes().decode(errors="replace") if size < 1 << 16 and source.exists() else ""
        return is_secret_file(str(source)) or redact(text, self._secrets) != text

    def _make_room(self, source: Path) -> bool:
        if os.path.lexists(self._mirror_of(source)) or not os.path.exists(source):
            return False
        self._make_folder(self._mirror_of(source).parent)
        return True

    def _make_folder(self, folder: Path) -> None:
        if not os.path.lexists(folder):
            self._make_folder(folder.parent)
            folder.mkdir()
            self.folders.append(folder)


def _exceeds(items: Iterable[object], limit: int) -> bool:
    return len(list(itertools.islice(items, limit + 1))) > limit


def _below(folder: Path) -> Iterable[str]:
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            yield entry.name
            if entry.is_dir(follow_symlinks=False):
                yield from _below(Path(entry.path))

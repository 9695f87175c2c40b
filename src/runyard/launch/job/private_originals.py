"""The private files that a job was given, so that a copy which it makes of one is closed too."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from runyard.base.files import walk_files
from runyard.base.readers import Readers, covers, readers_of
from runyard.launch.project.fingerprints import named_paths
from runyard.spec.secrets import SHORTEST
from runyard.store.home import Home
from runyard.store.run import Run
from runyard.store.run_files import written_files
from runyard.store.snapshots import Snapshots

MOST_FILES = 64  # each costs a pass over all that the job wrote
_EXCERPT = 1024


def private_excerpts(run: Run) -> list[bytes] | None:
    """A stretch of each that not all of the run's readers may read. None if there are too many."""
    files = list(itertools.islice(_private_files(run), MOST_FILES + 1))
    excerpts = {excerpt for path in files if len(excerpt := _excerpt(path)) >= SHORTEST}
    return None if len(files) > MOST_FILES else sorted(excerpts)


def _private_files(run: Run) -> Iterator[Path]:
    """Those of its project and its needs, and those that it names."""
    record, code = run.record(), run.latest().request().code
    paths = {os.path.join(record.job.directory, one) for one in record.job.inputs or ()}
    paths |= set(named_paths(record.job))
    if code is not None and code.stored is not None:
        store = Snapshots(run.path.parent)
        snapshot = store.read(code.stored)
        readers = _audience(run, Path(code.root))
        recorded = {entry.sha256 for entry in snapshot.files.values() if not covers(entry.readers, readers)}
        yield from map(store.content_path, recorded)
        paths |= {os.path.join(code.root, name) for name in snapshot.data}
    for needed in Home.of(run).existing({number for numbers in record.needs.values() for number in numbers}):
        paths |= {str(file.location) for file in written_files(needed)}
    for path in map(Path, paths):
        if not covers(readers_of(path, run.path), _audience(run, path)):
            yield from walk_files(path) if os.path.isdir(path) else [path]


def _audience(run: Run, original: Path) -> Readers:
    """Others can reach the run, so where that seems not to be so, an ACL may name anyone."""
    readers = readers_of(run.path, original)
    return "all" if readers == "owner" else readers


def _excerpt(path: Path) -> bytes:
    """From its middle, since many files begin alike."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _EXCERPT) // 2)
                return file.read(_EXCERPT).strip()
    return b""

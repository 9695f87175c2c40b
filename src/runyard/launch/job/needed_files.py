"""The files that a job gets from other runs: those of its needs, of its parent, and that `run:` names."""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from runyard.base.errors import RunyardError, UserError
from runyard.base.files import remove_tree
from runyard.base.readers import readers_of, restrict
from runyard.base.reflinks import clone_or_copy
from runyard.launch.project.workspace import Workspace
from runyard.spec.file_references import PREFIX, SELF, Reference, references_in
from runyard.spec.job import Job
from runyard.store.home import Home
from runyard.store.privacy import refuse_closed
from runyard.store.records import RunRecord
from runyard.store.run import Attempt, Run
from runyard.store.run_files import OUTPUT, FileFinder, WorkFolder, written_files

_COPIES = "referenced"  # in an attempt's folder, where no read-only view can be had


def files_of_needs(run: Run, record: RunRecord, say: Callable[[str], None]) -> dict[Path, Path]:
    """Where each file is, by the path that it would have had in the project. A later need's wins."""
    files: dict[Path, Path] = {}
    for name, runs in sorted(_needs(Home.of(run), record).items(), key=lambda need: need[1][0].id):
        written = [_in_place(needed) for needed in runs]
        writers = Counter(path for one in written for path in one)
        if several := [path for path, times in writers.items() if times > 1]:
            say(
                f"several runs of {name[0]} wrote {several[0].name}, so the job gets none of them. "
                f"Name one, as in {PREFIX}{runs[0].id}/PATH."
            )
        for one in written:
            files |= {path: location for path, location in one.items() if writers[path] == 1}
    return files


def folders_of_needs(run: Run, record: RunRecord) -> list[Path]:
    """Those that hold what they wrote, which the job may only read."""
    needed = Home.of(run).existing({number for numbers in record.needs.values() for number in numbers})
    folders = (folder for one in needed for folder in (one.output_dir, WorkFolder(one.path).top))
    return sorted(folder.resolve() for folder in folders if os.path.isdir(folder))


def _needs(home: Home, record: RunRecord) -> dict[tuple[str, tuple[int, ...]], list[Run]]:
    """With the needs of needs."""
    found: dict[tuple[str, tuple[int, ...]], list[Run]] = {}
    waiting = [record]
    while waiting:
        for name, numbers in waiting.pop().needs.items():
            key = (name, tuple(numbers))
            if not name.startswith(PREFIX) and key not in found and (runs := home.existing(numbers)):
                found[key] = runs
                waiting += [needed.record() for needed in runs]
    return found


def _in_place(run: Run) -> dict[Path, Path]:
    refuse_closed(run)
    home, start = run.path.parent.resolve(), os.path.realpath(run.record().job.directory)
    return {
        Path(os.path.normpath(os.path.join(start, file.path))): home
        / file.location.relative_to(run.path.parent)
        for file in written_files(run)
        if not file.path.startswith(OUTPUT) and file.location.is_file()
    }


def copy_parents_files(run: Run, record: RunRecord, workspace: Workspace) -> None:
    """For `fork --with-files`. The fork's recorded code is not replaced, unless the parent changed it."""
    assert record.files_of is not None
    if (parent := Home.of(run).numbered(record.files_of)) is None:
        raise RunyardError("the fork needs the files of a run that has been removed.")
    refuse_closed(parent)
    for file in written_files(parent):
        if file.path.startswith(OUTPUT):
            copy = run.output_dir / os.path.relpath(file.path, OUTPUT)
        else:
            copy = workspace.mirror_of(os.path.join(record.job.directory, file.path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        if file.location.is_symlink():
            copy.symlink_to(_moved(file.location.readlink(), parent, run))
        else:
            clone_or_copy(file.location, copy)
            restrict(copy, readers_of(file.location, copy))


def _moved(target: Path, parent: Run, run: Run) -> Path:
    """A link into the parent's folder, as `ln -s "$PWD/a"` makes, leads into the fork's."""
    for folder in (parent.path, parent.path.resolve()):
        if target.is_relative_to(folder):
            return run.path / target.relative_to(folder)
    return target


def has_files_to_continue(run: Run, job: Job) -> bool:
    """False if `resume:` names a file of the run's own that it had yet to write."""
    finder = FileFinder()
    try:
        for reference in references_in(job):
            if reference.run == SELF:
                finder.find(run, reference.path)
    except UserError:
        return False
    return True


class ReferencedFiles:
    """Gives each `run:` reference a path through which the other run's file cannot be changed."""

    def __init__(
        self,
        attempt: Attempt,
        record: RunRecord,
        view: Callable[[Path], Path | None],
        copies: Path | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        """Copies for a job with a `workspace` count towards its limit."""
        self._workspace = workspace
        self._copies = copies or attempt.path / _COPIES
        self._attempt, self._record, self._view = attempt, record, view
        self._paths: dict[Reference, str] = {}
        self._finder = FileFinder()

    def path_of(self, reference: Reference) -> str:
        if reference not in self._paths:
            run = self._run_of(reference)
            location = self._finder.find(run, reference.path)
            if reference.run != SELF:
                location = self._view(location.resolve()) or self._copy(run, location)
            self._paths[reference] = str(location)
        return self._paths[reference]

    def output_of(self, run: Run) -> Path:
        """For a job that has a working folder."""
        if not run.output_dir.is_dir() or self._view(run.output_dir.resolve()):
            return run.output_dir
        return self._copy(run, run.output_dir)

    def remove_copies(self) -> None:
        for attempt in self._attempt.run.attempts():
            remove_tree(attempt.path / _COPIES)

    def _run_of(self, reference: Reference) -> Run:
        if reference.run == SELF:
            return self._attempt.run
        home = Home.of(self._attempt.run)
        numbers = self._record.needs.get(reference.run) if reference.run in self._record.job.needs else None
        runs = home.existing(numbers) if numbers else [home.run(reference.run)]
        if len(runs) != 1:
            raise RunyardError(
                f"{reference} must name one run, but {reference.run} matches {len(runs)} runs."
            )
        return runs[0]

    def _copy(self, run: Run, location: Path) -> Path:
        copy = self._copies / str(run.id) / _short_digest(location) / location.name
        if not copy.exists():  # node 0 makes it, before any other node asks
            copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

            def copy_file(original: str | Path, place: str | Path) -> None:
                if self._workspace is None:
                    clone_or_copy(original, place)
                else:
                    self._workspace.copy_in(Path(original), Path(place), part_of=location.resolve())

            if location.is_dir():
                shutil.copytree(location, copy, copy_function=copy_file, ignore_dangling_symlinks=True)
            else:
                copy_file(location, copy)
        return copy


def _short_digest(path: Path) -> str:
    """Tells apart files of one name, and is the same on every node."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:8]

"""What jobs need on the other machine: their code, the data and the runs that they name, and secrets."""

import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.places import absolute, is_url, locations_in
from runyard.base.units import count, format_size
from runyard.launch.job.prepare import marked_settings, needs_code
from runyard.launch.project.fingerprints import named_paths
from runyard.launch.project.workspace import shared_paths
from runyard.launch.ssh.messages import Blobs, Lacking, Stamp, Survey
from runyard.launch.ssh.paths import Paths
from runyard.launch.ssh.session import Session
from runyard.launch.submit.submission import Submission
from runyard.spec.file_references import SELF, references_in
from runyard.spec.job import Job
from runyard.spec.secret_files import is_secret_file
from runyard.spec.settings import NamesARun
from runyard.spec.template import render_text
from runyard.spec.values import has_key, lookup
from runyard.store.home import MARKER, Home
from runyard.store.records import Code
from runyard.store.run import Run
from runyard.store.snapshots import Snapshot, Snapshots

# Every machine has its own.
_SYSTEM = re.compile(
    r"/(?:bin|sbin|usr|lib\w*|etc|dev|proc|sys|run|opt|nix|System|Library)(?:/.*)?|/(?:var/)?tmp"
)
_MOST_FILES = 100_000
_BATCH = 8 << 20


def runs_named_by(job: Job, home: Home) -> dict[str, Run]:
    """By the words that name them: in `run:` references, as starting weights, and as paths."""
    words = [one.run for one in references_in(job) if one.run != SELF and one.run not in job.needs]
    for key in marked_settings(job.recipe, NamesARun):
        value = lookup(job.config, key) if has_key(job.config, key) else None
        words += [value.partition("@")[0]] if isinstance(value, str) else []
    paths = (Path(path.partition("@")[0]) for path in locations_in([job.config, job.command, job.env]))
    words += [path.relative_to(home.path).parts[0] for path in paths if home.path in path.parents]
    found = {}
    for word in words:
        try:
            found[word] = home.run(word)
        except UserError:  # a model's name, or a mistake that submitting reports
            continue
    return found


class Shipment:
    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._settings = submission.target.ssh
        self._home = submission.home
        self.store = Snapshots(submission.home.path)
        self.jobs: list[Job] = []
        self.codes: dict[tuple[str | None, str], Code | None] = {}  # by snapshot and the job's folder
        self.captured: dict[str, tuple[Code, str]] = {}  # today's, by the job's folder
        self.recorded: dict[str, str] = {}  # snapshots, by the project's folder
        self.runs: dict[int, Run] = {}
        self.meanings: dict[str, int] = {}
        self._snapshots: dict[str, Snapshot] = {}
        self._data: dict[str, dict[str, Stamp]] = {}
        self._folders: set[str] = set()
        self._considered: set[tuple[str, str | None]] = set()

    @property
    def folders(self) -> list[str]:
        return sorted(self._folders)

    @property
    def moved(self) -> list[str]:
        """The paths that have a place of their own there."""
        roots = {*self.recorded, *(code.root for code, _ in self.captured.values())}
        wide = {str(folder) for folder in (Path.home(), *Path.home().parents)}
        return sorted((roots - wide) | self._data.keys() | self._settings.paths.keys())

    def add_job(self, job: Job, file: str | None, recorded: Code | None = None) -> None:
        """With today's code, unless it has `recorded` code."""
        code = recorded
        if recorded is not None and recorded.snapshot is None:
            raise UserError(f"{job.name} ran in place, so it has no code that can be sent.")
        if recorded is not None and recorded.snapshot is not None:
            self.recorded[recorded.root] = recorded.snapshot
        elif needs_code(job) and job.directory != str(self._home.path):
            code = self._capture(job, file)
        self.jobs.append(job)
        self.codes[code.snapshot if code else None, job.directory] = code
        self._folders.add(job.directory)
        self._add_snapshot(code)
        for word, run in runs_named_by(job, self._home).items():
            self.meanings[word] = run.id
            self.add_run(run)
        for path in self._paths_of(job):
            if (key := (path, code.snapshot if code else None)) not in self._considered:
                self._considered.add(key)
                self._add_data(path, code, shared_paths(job))

    def add_run(self, run: Run) -> None:
        if run.id not in self.runs:
            self.runs[run.id] = run
            record = run.record()
            for code in (record.code, *(one.request().code for one in run.attempts() if one.number)):
                self._add_snapshot(code)

    def add_needs(self, run: Run) -> None:
        for needed in self._home.existing(one for found in run.record().needs.values() for one in found):
            self.add_run(needed)

    def send(self, link: Session, paths: Paths) -> None:
        """Only what the other machine lacks."""
        survey = Survey(list(self._snapshots), self._data, self._mapped())
        lacking = link.ask(survey, Lacking)
        contents = set(lacking.contents)
        if lacking.manifests:
            manifests = [self.store.manifest_path(name).read_bytes() for name in lacking.manifests]
            contents.update(link.ask(Blobs(manifests=manifests), Lacking).contents)
        wanted = {entry.sha256 for one in self._snapshots.values() for entry in one.files.values()}
        batch, size = [], 0
        for sha256 in contents & wanted:
            batch.append(self.store.content_path(sha256).read_bytes())
            if (size := size + len(batch[-1])) > _BATCH:
                link.channel.send(Blobs(contents=batch))
                batch, size = [], 0
        if batch:
            link.channel.send(Blobs(contents=batch))
        stamps = {name: stamp for files in self._data.values() for name, stamp in files.items()}
        if due := [name for name in lacking.data if name in stamps]:
            size = sum(stamps[name][0] for name in due)
            tops = ", ".join([top for top, files in self._data.items() if files.keys() & set(due)][:5])
            notice(f"Sending {count(len(due), 'file')} ({format_size(size)}) to {link.target.name}: {tops}")
            options = ["--copy-links", "--ignore-times", "--no-implied-dirs"]
            link.connection.copy(
                Path("/"), paths.root, [name[1:] for name in due], upward=True, options=options
            )

    def report_left_out(self) -> None:
        """Data that a job may open without naming it."""
        placed = [*self._data, *self._settings.paths]
        for code in {code.root: code for code, _ in self.captured.values()}.values():
            left = [
                name
                for name in self._snapshots[str(code.snapshot)].data
                if not any(_overlap(f"{code.root}/{name}", path) for path in placed)
            ]
            if left:
                shown = ", ".join(left[:5]) + (f" and {len(left) - 5:,} more" if len(left) > 5 else "")
                notice(f"note: not sent, since neither the job nor the target's `paths` names it: {shown}")

    def _capture(self, job: Job, file: str | None) -> Code:
        """Mapped paths, and links that leave the project, are data there, whatever they are here."""
        if job.directory not in self.captured:
            code, patch = self._submission.capture(job, Path(file) if file else None, in_place=False)
            snapshot, root = self.store.read(str(code.snapshot)), Path(code.root)
            inside = [Path(path) for path in self._settings.paths if root in Path(path).parents]
            data = [str(path.relative_to(root)) for path in inside]
            data += [name for name, target in snapshot.links.items() if os.path.isabs(target)]
            if data:

                def is_code(name: str) -> bool:
                    return not any(_is_within(name, other) for other in data)

                above = {str(folder) for name in data for folder in Path(name).parents[:-1]}
                snapshot = replace(
                    snapshot,
                    files={name: entry for name, entry in snapshot.files.items() if is_code(name)},
                    links={name: target for name, target in snapshot.links.items() if is_code(name)},
                    folders=sorted(filter(is_code, {*snapshot.folders, *above})),
                    data=[*filter(is_code, snapshot.data), *data],
                    secret=list(filter(is_code, snapshot.secret)),
                )
                code = replace(code, snapshot=self.store.add(snapshot))
            self.captured[job.directory] = (code, patch)
        return self.captured[job.directory][0]

    def _add_snapshot(self, code: Code | None) -> None:
        if code is None or code.stored is None or code.stored in self._snapshots:
            return
        snapshot = self._snapshots[code.stored] = self.store.read(code.stored)
        if snapshot.secret:
            raise UserError(
                f"{snapshot.secret[0]} holds a secret, which would be stored on the other machine. "
                "Read it from a variable, and name that in the target's `send_env`."
            )

    def _paths_of(self, job: Job) -> Iterator[str]:
        named = (path for path in named_paths(job) if not _SYSTEM.fullmatch(path))
        declared = [render_text(entry, job.spelled_config()) for entry in job.inputs or ()]
        declared += [mount.source for mount in job.mounts.values() if mount.source]
        if job.recipe:  # `XX` stands for a language
            declared += locations_in(job.config.get("data"))
            declared += [one.replace("XX", "*") for one in declared if "XX" in os.path.basename(one)]
        too_wide = {Path(job.directory), Path.home(), Path(tempfile.gettempdir())}
        too_wide |= {parent for folder in too_wide for parent in folder.parents}
        yield from (path for path in named if Path(path) not in too_wide)
        for entry in declared:
            if not (entry.startswith("$") or is_url(entry)):
                path = absolute(entry, Path(job.directory))
                if os.path.exists(path):
                    yield path
                elif matches := glob.glob(path, recursive=True):
                    yield from matches
                    self._data.setdefault(path, {})  # so that the pattern is moved too

    def _add_data(self, path: str, code: Code | None, shared: list[str]) -> None:
        if any(_is_within(path, other) for other in (str(self._home.path), *self._settings.paths)):
            return
        tops = [path]
        if code is not None and _is_within(path, code.root):
            snapshot = self._snapshots[str(code.snapshot)]
            data = [f"{code.root}/{name}" for name in snapshot.data]
            tops = [max(path, one, key=len) for one in data if _overlap(path, one)]
        for top in tops:
            if top not in self._data and os.path.exists(top):
                self._folders |= {top} if os.path.isdir(top) else set()  # it may be empty, as for results
                left = [*shared, *self._settings.paths]
                self._data[top] = dict(self._within_limits(top, _files_at(top, left)))

    def _within_limits(self, top: str, files: Iterable[tuple[str, Stamp]]) -> Iterator[tuple[str, Stamp]]:
        known = {name: stamp for found in self._data.values() for name, stamp in found.items()}
        number, size = len(known), sum(stamp[0] for stamp in known.values())
        for name, stamp in files:
            if name not in known:
                number, size = number + 1, size + stamp[0]
            if size > self._settings.max_upload or number > _MOST_FILES:
                limit = f"{_MOST_FILES:,} files"
                if size > self._settings.max_upload:
                    limit = f"the target's max_upload of {format_size(self._settings.max_upload)}"
                raise UserError(
                    f"with {top}, the data to send is more than {limit}. If {self._submission.target.name} "
                    f"has it already, say where in the target: paths: {{{top}: /its/path}}"
                )
            yield name, stamp

    def _mapped(self) -> dict[str, str]:
        """A target may map many data sets, and only those that these jobs can reach must be there."""
        roots = [*self.recorded, *(code.root for code, _ in self.captured.values())]
        said = repr([(job.config, job.command, job.env, job.inputs, job.mounts) for job in self.jobs])
        reached = [*roots, *(path for path, _ in self._considered)]
        return {
            near: far
            for near, far in self._settings.paths.items()
            if os.path.basename(near) in said or any(_overlap(near, path) for path in reached)
        }


def _files_at(path: str, left: list[str], above: tuple[str, ...] = ()) -> Iterator[tuple[str, Stamp]]:
    """Links are followed, as the job follows them."""
    if any(_is_within(path, other) for other in left):
        return
    if os.path.isfile(path):
        if is_secret_file(path):
            notice(
                f"note: {path} is not sent, since it holds secrets. The target's `send_env` passes variables."
            )
        else:
            status = os.stat(path)
            yield path, (status.st_size, status.st_mtime_ns)
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in above:
        for name in [] if os.path.exists(f"{path}/{MARKER}") else sorted(os.listdir(path)):
            yield from _files_at(f"{path}/{name}", left, (*above, real))


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def _overlap(one: str, other: str) -> bool:
    return _is_within(one, other) or _is_within(other, one)

"""The files that a command names, and fingerprints that show when its data has changed."""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from runyard.base.files import file_digest, walk_files
from runyard.spec.job import Job
from runyard.spec.secrets import is_secret_variable
from runyard.spec.template import command_of, env_of, words_of
from runyard.spec.values import flatten
from runyard.store.records import Code
from runyard.store.snapshots import Snapshot, Snapshots, is_log

_HASHED_BYTES = 8 << 20  # of each input; past that, sizes and modification times stand for content
_LISTED_FILES = 20_000
# These say where a job runs, not what it computes.
_INCIDENTAL = re.compile(
    r"(?:RUNYARD|CUDA|OMP|SLURM|SSH|TMUX|XDG)\w*|\w*(?:PATH|PWD)|TERM|COLUMNS|DISPLAY|SHLVL"
)


def named_paths(job: Job) -> list[str]:
    """The existing paths among a job's arguments, settings and variables, made absolute."""
    words = words_of(command_of(job))[0 if isinstance(job.command, str) else 1 :]
    values = [
        item
        for value in flatten(job.config).values()
        for item in (value if isinstance(value, list) else [value])
    ]
    texts = [*words, *env_of(job).values(), *(value for value in values if isinstance(value, str))]
    candidates = {part for text in texts for part in (text, *re.split(r"[\s=,;'\"()<>|&]+", text)) if part}
    paths = {os.path.normpath(os.path.join(job.directory, part)) for part in candidates if len(part) < 4096}
    return sorted(path for path in paths if os.path.exists(path))


class Fingerprints:
    """Remembers each path's fingerprint, since a sweep's trials share most of their inputs."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._known: dict[str, str] = {}
        self._project = functools.cache(self._read_project)

    def of_command(self, job: Job, code: Code | None) -> dict[str, str]:
        """By path: what the job names or mounts, and the project's data; by `$NAME`, its variables."""
        assert code is not None
        root = Path(code.root)
        snapshot, kept, project_data = self._project(root, code.snapshot)
        line = " ".join(words_of(command_of(job)))
        named = [
            path
            for path in named_paths(job)
            # A folder that is named by its absolute path is read in the project, not in its copy.
            if os.path.relpath(path, root) not in kept or (path in line and os.path.isdir(path))
        ]
        mounted = [mount.source for mount in job.mounts.values() if mount.source and not mount.writable]
        variables = {*snapshot.variables, *re.findall(r"\$\{?([A-Z]\w*)", line)} - job.env.keys()
        return {**project_data, **self._of_all([*named, *mounted], root), **_of_variables(variables)}

    def _read_project(self, root: Path, name: str | None) -> tuple[Snapshot, set[str], dict[str, str]]:
        """Also the paths that are code, and the fingerprints of the data that any of its jobs may read."""
        snapshot = Snapshots(self._home).read(name) if name else Snapshot(files={})
        paths = [str(root / path) for path in snapshot.data if not is_log(path)]
        paths += [path for path in snapshot.links.values() if os.path.isabs(path)]
        paths += [str(path) for folder in ("data", "datasets") if (path := root.parent / folder).is_dir()]
        kept = {path for path in (*snapshot.files, *snapshot.folders, *snapshot.linked) if not is_log(path)}
        return snapshot, kept, self._of_all(paths, root)

    def _of_all(self, paths: list[str], root: Path) -> dict[str, str]:
        return {
            os.path.relpath(path, root) if Path(path).is_relative_to(root.parent) else path: self._of(path)
            for path in sorted(paths)
            if self._is_data(Path(path), root)
        }

    def _is_data(self, path: Path, root: Path) -> bool:
        surrounds = root.is_relative_to(path) or self._home.is_relative_to(path)
        return not surrounds and path.parts[1:2] not in (("dev",), ("proc",), ("sys",), ("usr",), ("bin",))

    def _of(self, path: str) -> str:
        if path not in self._known:
            files = walk_files(Path(path)) if os.path.isdir(path) else [Path(path)]
            self._known[path] = _fingerprint(Path(path), itertools.islice(files, _LISTED_FILES))
        return self._known[path]


def _of_variables(names: set[str]) -> dict[str, str]:
    """Inherited variables that the code reads are inputs too."""
    wanted = sorted(name for name in names & os.environ.keys() if not _INCIDENTAL.fullmatch(name))
    return {
        f"${name}": hashlib.sha256(os.fsencode(os.environ[name])).hexdigest()[:20]
        for name in wanted
        if not is_secret_variable(name)
    }


def _fingerprint(top: Path, files: Iterable[Path]) -> str:
    digest, budget = hashlib.sha256(), _HASHED_BYTES
    for file in files:
        if "__pycache__" in file.parts or not os.path.isfile(file) or not os.access(file, os.R_OK):
            continue
        status = file.stat()
        budget -= max(status.st_size, 4096)
        content = file_digest(file) if budget >= 0 else status.st_mtime_ns
        digest.update(os.fsencode(f"{file.relative_to(top)}\0{status.st_size}\0{content}\0"))
    return digest.hexdigest()[:20]

"""A project's Python environment on the other machine: named here by what it holds, and built there once."""

import os
import posixpath
import re
import shutil
import subprocess
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.launch.ssh.installation import name_for, requirements
from runyard.launch.ssh.messages import Environment
from runyard.spec.job import Job
from runyard.spec.secret_files import text_in
from runyard.spec.target import Target
from runyard.store.records import Code
from runyard.store.snapshots import Snapshot, Snapshots

_FILES = ("uv.lock", "pylock.toml", "requirements.txt", "pyproject.toml")  # the first that is there counts
_NOT_READ = ("environment.yml", "environment.yaml", "poetry.lock", "Pipfile.lock", "setup.py")
_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)", re.MULTILINE)
# The job runs its own snapshot, so the project is not installed as it was when the environment was built.
_ITSELF = re.compile(r"^\s*(?:-e|--editable)?[\s=]*\./?(?:\[.*\])?\s*(?:#.*)?$", re.MULTILINE)
# A package in one of the project's folders, as a list of requirements or a TOML file names it.
_LOCAL = re.compile(
    r"""^\s*(?:(?:-e|--editable)[\s=]+|(?=[\w.-]*/))([^\s\[]+)"""
    r"""|\b(?:editable|directory|path) *= *["'](.+?)["']""",
    re.MULTILINE,
)
_EXTRA_OF_RECIPE = {"llm": "llm", "classifier": "llm"}
_EXTRA_OF_DATA = {".parquet": "parquet", "s3://": "s3", "gs://": "gcs"}


def environment_for(
    jobs: Sequence[Job], code: Code | None, directory: str, store: Snapshots, target: Target
) -> Environment | None:
    """None where runyard's own will do. `directory`, where a job starts, is this machine's."""
    computes = any(job.recipe or "runyard.worker" in str(job.command) for job in jobs)
    extras: set[str] = {target.backend, *(tracker for job in jobs for tracker in job.track)}
    extras |= {_EXTRA_OF_RECIPE.get(job.recipe or "", "") for job in jobs}
    settings = repr([job.config for job in jobs if job.recipe])
    extras |= {extra for sign, extra in _EXTRA_OF_DATA.items() if sign in settings}
    packages = requirements(computes=computes, extras=frozenset(extras))
    if code is not None and code.snapshot is not None:
        project = _Project(store, store.read(code.snapshot), Path(code.root))
        if file := project.list_of_needs(os.path.relpath(directory, code.root)):
            importable = project.importable(file)
            name = name_for(project.digests(file), packages, importable)
            return Environment(name, code.snapshot, file, packages, importable)
    return None if packages == requirements() else Environment(name_for(packages), None, None, packages, [])


class _Project:
    def __init__(self, store: Snapshots, snapshot: Snapshot, root: Path) -> None:
        self._store, self._files, self._root = store, snapshot.files, root
        self._folders = snapshot.folders

    def list_of_needs(self, start: str) -> str | None:
        folders = [Path(start), *Path(start).parents]
        for file in (str(folder / name) for folder in folders for name in _FILES):
            if file in self._files and (not file.endswith("pyproject.toml") or self._is_package(file)):
                return file
        if unread := [name for folder in folders for name in _NOT_READ if str(folder / name) in self._files]:
            notice(
                f"note: no environment is built from {unread[0]}. Add a requirements.txt or a uv.lock, "
                "or give the target `python:` or `setup:`."
            )
        return None

    def digests(self, file: str) -> list[str]:
        """Of the file, those that it includes, the choice of Python, and local packages."""
        found = [file, posixpath.join(posixpath.dirname(file), ".python-version")]
        for name in found:
            included = _INCLUDE.findall(self._text(name)) if name in self._files else []
            paths = [posixpath.normpath(posixpath.join(posixpath.dirname(name), one)) for one in included]
            found += [path for path in paths if path not in found]
        found = [name for name in found if name in self._files]
        folder = Path(file).parent
        local = {
            Path(posixpath.normpath(folder / "".join(match)))
            for name in found
            for match in _LOCAL.findall(self._text(name))
        } - {folder}
        found += sorted(name for name in self._files if any(map(Path(name).is_relative_to, local)))
        return [self._files[name].sha256 for name in found]

    def importable(self, file: str) -> list[str]:
        folder = Path(file).parent
        if not (self._is_package(str(folder / "pyproject.toml")) or _ITSELF.search(self._text(file))):
            return []
        return [str(self._root / (folder / "src" if str(folder / "src") in self._folders else folder))]

    def _is_package(self, file: str) -> bool:
        try:
            return file in self._files and "project" in tomllib.loads(self._text(file))
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{self._root / file}: {error}.") from None

    def _text(self, file: str) -> str:
        return text_in(self._store.content(self._files[file], self._root / file))


def build(wanted: Environment, shelf: Path, store: Snapshots) -> Path:
    """Returns its folder. It is linked into place only when whole, and never changes afterwards."""
    final = shelf / wanted.name
    if not final.exists():
        notice(f"Building the environment for {wanted.file or 'runyard'}; later runs will reuse it.")
        draft = Path(tempfile.mkdtemp(prefix=f"{wanted.name}.", dir=shelf))
        try:
            _install(wanted, draft, store)
            final.symlink_to(draft.name)
        except BaseException as error:
            shutil.rmtree(draft, ignore_errors=True)
            if not (isinstance(error, FileExistsError) and final.exists()):  # else another was quicker
                raise
    return final


def _install(wanted: Environment, folder: Path, store: Snapshots) -> None:
    project = folder / "project"  # kept, since a requirement may be one of its folders
    file = project / (wanted.file or "none")

    def uv(*words: str | Path) -> str:
        env = {
            **os.environ,
            "UV_PROJECT_ENVIRONMENT": str(folder),
            "VIRTUAL_ENV": str(folder),
            "NO_COLOR": "1",
        }
        command = [os.environ["RUNYARD_UV"], *map(str, words)]
        done = subprocess.run(command, cwd=file.parent, env=env, capture_output=True, text=True)
        if done.returncode:
            said = "\n  ".join(done.stderr.strip().splitlines()[-20:])
            raise UserError(f"the environment for {wanted.file or 'runyard'} will not build:\n  {said}")
        return done.stdout

    file.parent.mkdir(parents=True)
    for name, entry in store.read(wanted.snapshot).files.items() if wanted.snapshot else ():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        store.copy_out(entry, project / name, project / name)
    is_chosen = file.name == "uv.lock" or (file.parent / ".python-version").exists()
    uv("venv", "--allow-existing", *([] if is_chosen else ["--python", ">=3.11"]), folder)
    install = ["pip", "install", "--python", str(folder / "bin/python")]
    own = []
    if file.name == "uv.lock":
        uv("sync", "--frozen", "--no-install-project")
    elif file.name == "pylock.toml":
        uv(*install, "--requirements", file)
    elif wanted.file:
        if file.suffix == ".txt":
            file.write_text(_ITSELF.sub("", text_in(file.read_bytes())), encoding="utf-8")
        own = ["--requirements", file.name]
    (held := folder / "locked.txt").write_text(uv("pip", "freeze", "--exclude-editable"), encoding="utf-8")
    uv(*install, *own, "--constraints", os.path.relpath(held, file.parent), *wanted.packages)
    for site in folder.glob("lib/python*/site-packages"):
        (site / "runyard-project.pth").write_text("\n".join([*wanted.importable, ""]), encoding="utf-8")

"""Shows a job files at the absolute paths that it expects, through bubblewrap and without root."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import RunyardError, UserError
from runyard.launch.job.sandbox import STEP
from runyard.spec.job import Job, Mount
from runyard.spec.secrets import MARKER
from runyard.store.home import Home
from runyard.store.records import RunRecord
from runyard.store.run import Attempt

_ROOT = Path("/")


@dataclass(frozen=True)
class _Source:
    path: Path | None  # None where nothing is, and for a secret
    writable: bool = True
    secret: str | None = None  # a variable's name


def check_mounts(job: Job) -> None:
    """At submission, before any run is made."""
    from runyard.plan.mounts import lacking_mounts

    if lacking := lacking_mounts(job):
        raise UserError(f"{job.name} needs {lacking[0]}")


def check_can_mount(job: Job) -> None:
    if (paths := list(_to_bind(job))) and isinstance(problem := _bubblewrap(), str):
        raise UserError(f"{job.name} expects {paths[0]}, and mounting it needs bubblewrap, {problem}")


def with_mounts(
    argv: list[str],
    cwd: Path,
    env: dict[str, str],
    job: Job,
    attempt: Attempt,
    record: RunRecord,
    originals: dict[Path, Path],
) -> list[str]:
    """The arguments that run `argv` with its mounts, and in its image, where `originals` are read-only."""
    recorded = attempt.request().job.mounts
    sources = {
        Path(os.path.realpath(path)): _source(
            path, recorded[path] if mount.secret else mount, attempt, record
        )
        for path, mount in _to_bind(job).items()
    }
    if job.image is not None and attempt.request().target.container:
        from runyard.launch.job import containers

        binds = [
            containers.Bind(
                source.path or containers.secret_file(str(source.secret), env), path, source.writable
            )
            for path, source in sources.items()
        ]
        binds += [containers.Bind(path, place, writable=False) for place, path in originals.items()]
        return containers.in_container(argv, cwd, env, job, attempt, binds)
    if not sources:
        return argv
    if isinstance(bubblewrap := _bubblewrap(), str):
        raise RunyardError(f"the job's mounts need bubblewrap, {bubblewrap}")
    for needed in (cwd, attempt.path, Path(sys.executable)):
        if hiding := next((path for path in sources if needed.resolve().is_relative_to(path)), None):
            raise RunyardError(f"the mount at {hiding} would hide {needed}, which the job needs.")
    layout = _layout(_ROOT, _Source(_ROOT), sources, is_shown=False)
    return [*STEP, "outside", *bubblewrap, *layout, "--chdir", str(cwd), "--", *STEP, "inside", *argv]


def _to_bind(job: Job) -> dict[str, Mount]:
    """A path that is mounted on itself is already there."""
    if not job.mounts:
        return {}
    from runyard.plan.mounts import is_open

    return {
        path: mount
        for path, mount in job.mounts.items()
        if not is_open(mount) and not (mount.source == path and not mount.subpath)
    }


@functools.cache
def _bubblewrap() -> list[str] | str:
    """The start of its command line, or else the end of a sentence that says why there is none."""
    if sys.platform != "linux":
        return "which exists only for Linux. Change the job to use local paths."
    if (program := shutil.which("bwrap")) is None:
        return "which is not installed. Install the package bubblewrap, as with: sudo apt install bubblewrap"
    for command in ([program], [program, "--unshare-user"]):  # root in a container may need the second
        trial = subprocess.run(
            [*command, "--dev-bind", "/", "/", "/bin/true"], capture_output=True, text=True
        )
        if trial.returncode == 0:
            return command
    return (
        f"which cannot run here ({trial.stderr.strip()}). An administrator can allow unprivileged user "
        "namespaces, or install bubblewrap's AppArmor profile."
    )


def _source(path: str, mount: Mount, attempt: Attempt, record: RunRecord) -> _Source:
    if mount.secret:
        if (name := MARKER.sub(r"\1", mount.secret)) not in os.environ:
            raise RunyardError(f"{path} should hold the secret {name}, and no such variable is set.")
        return _Source(None, writable=False, secret=name)
    if mount.result:
        runs = Home.of(attempt.run).existing(record.needs.get(mount.result, []))
        if len(runs) != 1:
            raise RunyardError(f"{path} should hold the result of {mount.result}, which is {len(runs)} runs.")
        folder = runs[0].output_dir
    else:
        folder = attempt.run.output_dir if mount.output else Path(mount.source or "")
    local = folder / (mount.subpath or "")
    if mount.output:
        local.mkdir(parents=True, exist_ok=True)
    if not local.exists():
        raise RunyardError(f"{local} should be mounted at {path}, and does not exist.")
    return _Source(local.resolve(), writable=mount.output or mount.writable)


def _layout(at: Path, source: _Source, mounts: dict[Path, _Source], is_shown: bool) -> list[str]:
    """bubblewrap's arguments for the tree under `at`, which shows `source` apart from the mounts in it.

    A mount needs a place to exist. Where there is none, the folder is rebuilt in memory from its entries, and
    then made read-only, so that nothing written there is lost in silence.
    """
    if at in mounts:
        source, is_shown = mounts[at], False
    inner = sorted({path.relative_to(at).parts[0] for path in mounts if at in path.parents})
    if not inner:
        return [] if is_shown else _bind(source, at)
    folder = source.path if source.path and source.path.is_dir() else None
    fits = folder is not None and all(_has_place(folder / name, at / name, source, mounts) for name in inner)
    if fits:
        arguments = [] if is_shown else _bind(source, at)
    else:
        arguments = [] if at == _ROOT else ["--tmpfs", str(at)]
        for entry in sorted(folder.iterdir()) if folder else []:
            if entry.name not in inner and entry.is_symlink():
                arguments += ["--symlink", os.readlink(entry), str(at / entry.name)]
            elif entry.name not in inner:
                arguments += _bind(_Source(entry, source.writable), at / entry.name, "-try")
    for name in inner:
        arguments += _layout(at / name, _Source(folder and folder / name, source.writable), mounts, fits)
    return arguments if fits else [*arguments, "--remount-ro", str(at)]


def _has_place(local: Path, at: Path, holder: _Source, mounts: dict[Path, _Source]) -> bool:
    """Jobs must be able to go on writing in the user's own folders, so there an empty place is made."""
    if os.path.lexists(local):
        wants_folder = at not in mounts or bool((path := mounts[at].path) and path.is_dir())
        return not local.is_symlink() and local.is_dir() == wants_folder
    own = [
        Path(os.path.realpath(folder)) for folder in (os.path.expanduser("~"), tempfile.gettempdir(), "/tmp")
    ]
    is_own = any(folder in at.parents for folder in (*own, *mounts) if folder != _ROOT)
    return is_own and holder.writable and os.access(local.parent, os.W_OK)


def _bind(source: _Source, at: Path, suffix: str = "") -> list[str]:
    if source.secret:
        return ["--ro-bind-data", source.secret, str(at)]
    return [("--dev-bind" if source.writable else "--ro-bind") + suffix, str(source.path), str(at)]

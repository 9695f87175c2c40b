"""Runs a job inside its `image`, through the runtime that its target names."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from runyard.base.errors import RunyardError, UserError
from runyard.base.places import cache_dir
from runyard.base.pulse import WATCH_VARIABLE
from runyard.launch.job.containers.images import image_for, pull
from runyard.launch.job.containers.runtimes import LABEL, RUNTIMES, Container
from runyard.launch.job.containers.runtimes import Bind as Bind
from runyard.launch.job.variables import COMMAND_GRACE_SECONDS, PYTHON_HOOK, grace_of
from runyard.launch.project.fingerprints import named_paths
from runyard.launch.project.survey import is_the_systems
from runyard.launch.project.workspace import shared_paths
from runyard.spec.job import Job
from runyard.spec.secrets import is_secret_variable
from runyard.spec.target import Target
from runyard.spec.template import env_of
from runyard.store.run import Attempt

REPORT = "leftovers"  # in the watched folder: an exit code or `running`, and a name, on each line
_PASSED = ("RUNYARD_", "SLURM_", "NCCL_", "GLOO_", "HF_", "WANDB_", "OMP_", "CUDA_VISIBLE_DEVICES")
_ANY_SHELL = 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"'

_KEEPER = Path(__file__).with_name("keeper.py")
# A shell cannot learn how an orphan ends. So without Python, any that outlives the command is reported.
_KEEPING = """
python3 -I -S -c 'import ctypes, subprocess; f""' 2>/dev/null && exec python3 -I -S "$0" "$@"
report=$1; shift 3; trap : HUP INT QUIT TERM USR1 USR2
(exec "$@") || exit
for process in /proc/[0-9]*; do
    read -r facts 2>/dev/null < "$process/stat" || continue
    name=${facts#*\\(}; set -- ${facts##*\\)}
    if [ "$process" != /proc/$$ ] && [ "$1" != Z ] && { [ "$3" = $$ ] || [ "$2 $PPID" = "1 1" ]; }; then
        echo "running ${name%\\)*}" >> "$report"
    fi
done
"""


def prepare_image(job: Job, target: Target) -> None:
    """At submission, since a compute node may have no network."""
    if job.image is not None and target.container == "apptainer":
        pull(job, _program("apptainer", UserError))


def in_container(
    argv: list[str],
    cwd: Path,
    env: dict[str, str],
    job: Job,
    attempt: Attempt,
    mounts: list[Bind],
) -> list[str]:
    """The arguments that run `argv` in the job's image. `env` gets what the runtime itself reads."""
    declared, target = env_of(job), attempt.request().target
    watched, runtime = Path(env[WATCH_VARIABLE]), str(target.container)
    container = Container(
        image=image_for(job, runtime),
        argv=_kept(_with_the_images_programs(argv, job), job, watched, runtime),
        cwd=cwd,
        variables=[
            name
            for name, value in env.items()
            if name in declared
            or os.environ.get(name) != value
            or name.startswith(_PASSED)
            or is_secret_variable(name)
        ],
        binds=sorted(
            {
                bind.target: bind for bind in (*_host_binds(job, attempt), Bind(watched, watched), *mounts)
            }.values(),
            key=lambda bind: bind.target,
        ),
        owner=_owner(attempt),
        options=target.container_options,
        has_company=max(job.resources.nodes, job.resources.local_ranks, target.slurm.runs_at_once) > 1,
    )
    return [_program(runtime, RunyardError), *RUNTIMES[runtime].arguments(container, env)]


def secret_file(name: str, env: dict[str, str]) -> Path:
    """A variable's value as a file in the supervisor's private folder, which goes when the job does."""
    path = Path(env[WATCH_VARIABLE], f"secret-{name}")
    if not path.exists():
        path.write_bytes(os.fsencode(os.environ[name]))
    return path


def remove_containers(attempt: Attempt) -> None:
    """Docker's and Podman's containers outlive a client that was killed."""
    runtime = attempt.request().target.container
    if runtime in ("docker", "podman") and (program := shutil.which(runtime)):
        listing = [program, "ps", "--all", "--quiet", "--filter", f"label={LABEL}={_owner(attempt)}"]
        if found := subprocess.run(listing, capture_output=True, text=True).stdout.split():
            subprocess.run([program, "rm", "--force", *found], capture_output=True)


def _program(runtime: str, error: type[RunyardError]) -> str:
    name = RUNTIMES[runtime].program
    if (program := shutil.which(name)) is None:
        raise error(f"the target runs images with {runtime}, but {name} is not on the PATH.")
    return program


def _owner(attempt: Attempt) -> str:
    return hashlib.sha256(os.fsencode(attempt.folder)).hexdigest()[:16]


def _with_the_images_programs(argv: list[str], job: Job) -> list[str]:
    if job.recipe is not None:
        return ["python3", *argv[1:]]
    if isinstance(job.command, str):
        return ["sh", "-c", _ANY_SHELL, "sh", argv[-1]]
    return argv


def _kept(argv: list[str], job: Job, watched: Path, runtime: str) -> list[str]:
    """A container ends with its command. A recipe exits only when its work is done."""
    if job.recipe is not None:
        return argv
    seconds = grace_of(job) or COMMAND_GRACE_SECONDS
    return ["sh", "-c", _KEEPING, str(_KEEPER), str(watched / REPORT), str(seconds), runtime, *argv]


def _host_binds(job: Job, attempt: Attempt) -> Iterable[Bind]:
    """What the job knows by its path on the host, apart from what would hide the image's own programs."""
    code = attempt.request().code
    wanted = [
        attempt.run.path.parent,
        cache_dir(),
        job.directory,
        *named_paths(job),
        *shared_paths(job),
        code and code.root,
    ]
    paths = {Path(path) for path in wanted if path and os.path.exists(path)}
    paths |= {path.resolve() for path in paths}
    paths = {path for path in paths if len(path.parts) > 1 and not is_the_systems(path)}
    yield from (Bind(path, path) for path in paths if paths.isdisjoint(path.parents))
    yield from (Bind(path, path, writable=False) for path in (Path(PYTHON_HOOK), _KEEPER))

"""Where a job starts, and the variables that it gets."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.units import parse_duration
from runyard.launch.project.workspace import Workspace, shared_paths
from runyard.spec.file_references import PREFIX
from runyard.spec.job import Job
from runyard.spec.secrets import HANDOVER
from runyard.spec.template import env_of
from runyard.store.home import Home
from runyard.store.records import RunRecord, Start
from runyard.store.run import ATTEMPT_VARIABLE, Attempt, Run

PYTHON_HOOK = str(Path(__file__).parent / "python_hook")
SOURCE = "RUNYARD_SOURCE"  # where runyard is behind ssh, which a job's own PYTHONPATH must not hide
COMMAND_GRACE_SECONDS = 10.0
_NODE_TIMEOUT_SECONDS = 20.0
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "RUNYARD_LEADER")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")


def search_path(*entries: str | None) -> str:
    return os.pathsep.join(entry for entry in entries if entry)


def grace_of(job: Job) -> float | None:
    """The seconds that the user gives the job to stop in."""
    return duration_of(job, "RUNYARD_GRACE")


def node_timeout_of(job: Job) -> float:
    """How long a node may take to appear, and how long it may be silent."""
    return duration_of(job, "RUNYARD_NODE_TIMEOUT") or _NODE_TIMEOUT_SECONDS


def check_durations(job: Job) -> None:
    for variable in ("RUNYARD_GRACE", "RUNYARD_NODE_TIMEOUT", "RUNYARD_QUIET"):
        duration_of(job, variable)


def duration_of(job: Job, variable: str) -> float | None:
    text = job.env.get(variable) or os.environ.get(variable)
    try:
        return parse_duration(text) if text else None
    except ValueError as error:
        raise UserError(f"{variable}: {error}.") from None


def place_of(job: Job, workspace: Workspace | None, *, fills: bool = True) -> tuple[Path, dict[str, str]]:
    """The folder that the job starts in, made if need be, and the variables that point Python at it."""
    hooked = search_path(PYTHON_HOOK, env_of(job).get("PYTHONPATH", os.environ.get("PYTHONPATH")))
    hooked = search_path(hooked, os.environ.get(SOURCE))
    if workspace is None:
        return Path(job.directory), {"PYTHONPATH": hooked}
    if fills:
        workspace.fill(shared_paths(job))
    return workspace.mirror_of(job.directory), {
        "PYTHONPATH": hooked,
        "RUNYARD_PROJECT": os.path.realpath(workspace.root),
        "RUNYARD_PROJECT_RUNS": str(workspace.runs),
        "RUNYARD_PROJECT_COPY": str(workspace.project),
    }


def variables(
    attempt: Attempt, record: RunRecord, job: Job, start: Start, defaults: dict[str, str]
) -> dict[str, str]:
    """The submitter's environment, then runyard's variables, then the job's own."""
    run = attempt.run
    home = Home.of(run)
    env = {name: value for name, value in os.environ.items() if not _is_outer_jobs(name)}
    if job.recipe is not None or ATTEMPT_VARIABLE in os.environ:  # the submitter's rank is not the job's
        env = {name: value for name, value in env.items() if name not in _RANK_VARIABLES}
    env |= defaults
    env["PYTHONUNBUFFERED"] = "1"  # so that logs and metrics are live
    if job.recipe is not None:
        env["PYTHONHASHSEED"] = "0"  # a vocabulary made from a set must be the same on every rank and attempt
    if job.hang_timeout and job.recipe is None:  # Horovod's warning of a stall would pass for progress
        env.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", str(round(min(10 * job.hang_timeout + 60, 1e9))))
    if start.threads is not None:
        env |= dict.fromkeys(_THREAD_VARIABLES, str(start.threads))
    if start.gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(start.gpus)
    return {
        **env,
        **env_of(job),
        ATTEMPT_VARIABLE: attempt.folder,
        "RUNYARD_HOOK": PYTHON_HOOK,  # for runyard.pth
        "RUNYARD_HOME": str(home.path),
        "RUNYARD_RUN_ID": str(run.id),
        "RUNYARD_RUN_NAME": record.job.name,
        "RUNYARD_OUTPUT": str(run.output_dir),
        "RUNYARD_CONFIG": str(attempt.path / "config.json"),
    }


def need_variables(home: Home, record: RunRecord, output_of: Callable[[Run], Path]) -> dict[str, str]:
    found = {}
    for name, numbers in record.needs.items():
        if not name.startswith(PREFIX):
            outputs = [str(output_of(needed)) for needed in home.existing(numbers)]
            found[f"RUNYARD_NEED_{re.sub(r'[^A-Z0-9]+', '_', name.upper())}"] = search_path(*outputs)
    return found


def _is_outer_jobs(name: str) -> bool:
    return name == HANDOVER or name.startswith(("RUNYARD_NEED_", "RUNYARD_PROJECT", "RUNYARD_RESUMING"))

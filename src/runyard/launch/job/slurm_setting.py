"""What a job sees of Slurm: its variables, and an `srun` whose tasks start in the working folder."""

import math
import os
import re
import shlex
import shutil
from pathlib import Path

from runyard.base.errors import RunyardError
from runyard.base.files import write_atomic
from runyard.base.processes import visible_gpus
from runyard.base.units import count
from runyard.launch.job import srun
from runyard.spec.job import Job
from runyard.store import records
from runyard.store.run import Attempt

# Lightning and others take these to mean that Slurm has started their ranks.
OF_A_TASK = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID")
_OF_A_STEP = re.compile(r"SLURM_(?:STEP|CPU_BIND)\w*")
_LOCAL_SCONTROL = """case "$1 $2" in "show hostname"*) echo localhost;;
*) echo "runyard: this job does not run on Slurm, so it has no scontrol $1." >&2; exit 1;; esac"""
_GUARD = """[ "$SLURM_JOB_ID" = {job} ] || exit 0
echo "print runyard: these tasks would start outside the working folder. Call srun by its bare name."
exit 1"""


def is_on_slurm(attempt: Attempt) -> bool:
    return "SLURM_JOB_ID" in os.environ and attempt.request().target.backend == "slurm"


def may_call_srun(job: Job, attempt: Attempt) -> bool:
    return job.recipe is None and not (job.image and attempt.request().target.container)


def check_gpus(job: Job) -> None:
    """Slurm can give a step fewer GPUs than its job has."""
    wanted, given = math.ceil(job.resources.gpus or 0), visible_gpus()
    if given is not None and len(given) < wanted and job.resources.launcher != "srun":
        raise RunyardError(f"it needs {count(wanted, 'GPU')} on each node, and Slurm gave it {len(given)}.")


def adjust(env: dict[str, str], job: Job, attempt: Attempt, node: int, cwd: Path) -> None:
    """Change the variables that the job inherits. Its own `env` stays as it is."""
    is_script, on_slurm = job.resources.launcher == "srun", is_on_slurm(attempt)
    added = {}
    if is_script:
        prefixes = ("SLURM_ARRAY_TASK_",) if on_slurm else ("SLURM_",)
        removed = [name for name in env if name.startswith(prefixes)]
        added = {"SLURM_SUBMIT_DIR": str(cwd), **({} if on_slurm else _as_on_slurm(job, attempt))}
        if "SLURM_ARRAY_TASK_ID" in job.env and not (on_slurm and "SLURM_ARRAY_JOB_ID" in env):
            trial = attempt.run.record().trial
            added["SLURM_ARRAY_JOB_ID"] = str(trial.sweep if trial else attempt.run.id)
    elif on_slurm:
        removed = [name for name in env if name in OF_A_TASK or _OF_A_STEP.fullmatch(name)]
        if job.resources.nodes > 1:  # the supervisors' step holds the whole allocation
            added = {"SLURM_OVERLAP": "1"}
    else:
        return
    for name in removed:
        if name not in job.env:
            del env[name]
    env |= {name: value for name, value in added.items() if name not in job.env}
    if may_call_srun(job, attempt):
        _stand_in(env, attempt, attempt.node_path(node) / "bin", on_slurm)


def offer_entry(attempt: Attempt, prefix: list[str], variables: dict[str, str]) -> None:
    """Tell the tasks that Slurm starts on this node how to get where the job's own processes are."""
    path = attempt.path / f"entry-{os.environ['SLURMD_NODENAME']}.json"
    records.write(path, {"prefix": prefix, "variables": variables})


def _stand_in(env: dict[str, str], attempt: Attempt, folder: Path, on_slurm: bool) -> None:
    if on_slurm:
        job_id = os.environ["SLURM_JOB_ID"]
        step = [*srun.SELF, "step", shutil.which("srun") or "srun", job_id, attempt.folder]
        programs = {"srun": f'exec {shlex.join(step)} "$@"', "guard": _GUARD.format(job=shlex.quote(job_id))}
        env.setdefault(srun.GUARD_VARIABLE, str(folder / "guard"))
    else:
        programs = {"srun": f'exec {shlex.join(srun.SELF)} local "$@"', "scontrol": _LOCAL_SCONTROL}
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in programs.items():
        if not (folder / name).exists():
            write_atomic(folder / name, os.fsencode(f"#!/bin/sh\n{text}\n"))
            (folder / name).chmod(0o755)
        if name != "guard":  # a function outlasts the PATH that `module load` or `bash -l` sets
            env[f"BASH_FUNC_{name}%%"] = f'() {{ {shlex.quote(str(folder / name))} "$@"\n}}'
    env["PATH"] = f"{folder}{os.pathsep}{env.get('PATH', os.defpath)}"


def _as_on_slurm(job: Job, attempt: Attempt) -> dict[str, str]:
    wanted, tasks = job.resources, job.resources.processes or 1
    values = {
        **dict.fromkeys(("JOB_ID", "JOBID"), attempt.run.id),
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), 1),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), "localhost"),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
        **dict.fromkeys(("NTASKS", "NPROCS", "NTASKS_PER_NODE"), wanted.processes),
        **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), wanted.gpus and math.ceil(wanted.gpus)),
        **dict.fromkeys(("CPUS_ON_NODE", "JOB_CPUS_PER_NODE"), math.ceil(wanted.cpus or tasks)),
        "CPUS_PER_TASK": wanted.cpus and math.ceil(wanted.cpus / tasks),
        "TASKS_PER_NODE": tasks,
        "MEM_PER_NODE": wanted.memory and wanted.memory >> 20,
        "JOB_NAME": job.name,
    }
    named = {f"SLURM_{name}": str(value) for name, value in values.items() if value is not None}
    return named | {"SLURMD_NODENAME": "localhost"}

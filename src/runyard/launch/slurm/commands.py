"""Slurm's commands, and reading their answers. Only those that every cluster has are used: no sacct."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import RunyardError
from runyard.store.tickets import Phase, Sighting

_QUERY_SECONDS = 20.0
_SUBMIT_SECONDS = 120.0  # sbatch itself retries for a while when the controller is busy
_DEFAULT_ARRAY_SIZE = 1001
_PREFERENCES = ("SQUEUE_", "SCANCEL_", "SLURM_TIME_FORMAT")  # the user's, which filter and reword answers
_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"), "pending"),
    **dict.fromkeys(("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"), "failed"),
    **dict.fromkeys(("OUT_OF_MEMORY", "PREEMPTED"), "failed"),
    "COMPLETED": "completed",
    "CANCELLED": "cancelled",
}


class SlurmError(RunyardError):
    """A command failed or gave no answer. The message is Slurm's own."""


@dataclass(frozen=True)
class Limits:
    cluster: str | None = None
    array_size: int = _DEFAULT_ARRAY_SIZE


@dataclass(frozen=True)
class Listed:
    job_id: str  # of the whole array
    index: int | None  # None also for the tasks of an array that were cancelled before they started
    sighting: Sighting
    folder_and_comment: str  # with a bar between them, which either may also hold


@dataclass(frozen=True)
class Facts:
    state: str = ""  # empty where Slurm has not answered
    restarts: int = 0
    is_preempted: bool = False
    time_limit: str = ""
    time_used: str = ""
    reason: str = ""


def on_cluster(clusters: str | None) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def limits(clusters: str | None = None) -> Limits:
    """Slurm's defaults, if the controller does not say."""
    try:
        config = _call(["scontrol", *on_cluster(clusters), "show", "config"])
    except SlurmError:
        return Limits()
    name = re.search(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE)
    sizes = [int(size) for size in re.findall(r"\b(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)]
    return Limits(name[1] if name else None, max(1, min(sizes, default=_DEFAULT_ARRAY_SIZE)))


def submit(script: Path, options: list[str], env: Mapping[str, str]) -> tuple[str, str]:
    """The job's id, and its cluster if sbatch names one."""
    reply = _call(["sbatch", "--parsable", *options, str(script)], _SUBMIT_SECONDS, env)
    if not (ids := re.findall(r"^(?:Submitted batch job )?(\d+)(?:;(\S*))?\s*$", reply, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id: {reply.strip()}")
    return ids[-1][0], ids[-1][1]


def queue(users: set[int], clusters: str | None) -> list[Listed]:
    """All these users' jobs, in one call. Slurm lists one that has ended for five minutes, by default."""
    options = ["--noheader", "--all", "--array", "--states=all", "--format=%F|%K|%T|%r|%Z|%k"]
    options += on_cluster(clusters)
    listed = []
    for line in _call(["squeue", *options, f"--user={','.join(map(str, sorted(users)))}"]).splitlines():
        if match := re.fullmatch(r"(\d+)\|(\d+|N/A)\|(\w+)\|([^|]*)\|(.*)", line.strip()):
            job_id, index, state, reason, rest = match.groups()
            reason = "" if reason == "None" else reason
            phase = _PHASES.get(state, "running")
            detail = reason if phase == "pending" else f"{state} ({reason})" if reason else state
            sighting = Sighting(phase=phase, detail=detail)
            listed.append(Listed(job_id, int(index) if index.isdecimal() else None, sighting, rest))
        elif line.strip() and not listed and not line.startswith("CLUSTER:"):  # a later one may be a comment
            raise SlurmError(f"squeue printed what runyard cannot read: {line[:200]}")
    return listed


def describe(job: str) -> Facts:
    """From squeue, since scontrol hides the preemption of a job that has been requeued."""
    fields = "State:30,RestartCnt:30,PreemptTime:30,TimeLimit:30,TimeUsed:30,Reason:100"
    reply = _call(["squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", f"--Format={fields}"])
    if not (found := re.search(r"^(\w+) +(\d+) +(\S+) +(\S+) +(\S+) +(.*?) *$", reply, re.MULTILINE)):
        raise SlurmError(f"squeue does not list job {job}")
    state, restarts, preempted, limit, used, reason = found.groups()
    return Facts(state, int(restarts), preempted[0].isdecimal(), limit, used, reason)


def host_names() -> list[str]:
    """Inside a job: its nodes, in the order of srun's tasks. The controller is not asked."""
    return _call(["scontrol", "show", "hostnames"]).split()


def cancel(jobs: list[str], *options: str) -> None:
    _call(["scancel", "--quiet", *options, *jobs])


def requeue(jobs: list[str]) -> None:
    _call(["scontrol", "requeue", ",".join(jobs)])


def allow_requeue(job: str) -> None:
    _call(["scontrol", "update", f"JobId={job}", "Requeue=1"])


def _call(words: list[str], seconds: float = _QUERY_SECONDS, env: Mapping[str, str] | None = None) -> str:
    if env is None:
        env = {name: text for name, text in os.environ.items() if not name.startswith(_PREFERENCES)}
    try:
        done = subprocess.run(
            words,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{words[0]} did not answer in {seconds:g} s") from None
    except OSError as error:
        raise SlurmError(f"{words[0]}: {error.strerror}") from None
    if done.returncode:
        lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
        raise SlurmError("; ".join(lines[-5:]) or f"{words[0]} exited with code {done.returncode}")
    return done.stdout

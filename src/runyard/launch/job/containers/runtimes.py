"""Each runtime's command line. Variables pass by name, so that no secret stands in one."""

import contextlib
import csv
import io
import os
import resource
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from runyard.base.errors import RunyardError
from runyard.launch.host.survey import space_at
from runyard.launch.job.slurm_setting import OF_A_TASK

LABEL = "runyard.attempt"
_DEVICES = "CUDA_VISIBLE_DEVICES"
# srun shows a step all of its GPUs, and can leave some out. It also marks the command as a task.
_IN_A_STEP = (
    f'if [ "$1" != all ]; then for gpu in $(IFS=,; echo $1); do case ",${_DEVICES}," in *",$gpu,"*) ;; *) '
    'echo "runyard: Slurm left GPU $gpu out of the step of this container." >&2; exit 1;; esac; done; '
    f'export {_DEVICES}="$1"; fi; shift; unset {" ".join(OF_A_TASK)}; exec "$@"'
)


@dataclass(frozen=True)
class Bind:
    source: Path
    target: Path
    writable: bool = True


@dataclass(frozen=True)
class Container:
    image: str
    argv: list[str]
    cwd: Path
    variables: list[str]  # the names of those that the job sees
    binds: list[Bind]  # outer ones first
    owner: str
    options: list[str]
    has_company: bool  # other steps of the Slurm job use this node


@dataclass(frozen=True)
class Runtime:
    program: str
    arguments: Callable[[Container, dict[str, str]], list[str]]


def _apptainer(container: Container, env: dict[str, str]) -> list[str]:
    env |= {f"APPTAINERENV_{name}": env[name] for name in container.variables}
    return [
        *("--quiet", "exec", "--cleanenv", "--no-eval", "--pwd", str(container.cwd)),
        *(["--nv"] if _gpus(env) else []),
        *(word for bind in container.binds for word in ("--mount", _mount(bind))),
        *container.options,
        container.image,
        *container.argv,
    ]


def _docker(container: Container, env: dict[str, str]) -> list[str]:
    devices = _hosts_gpus(env)
    gpus = ["--gpus", "all" if devices == ["all"] else f'"device={",".join(devices)}"'] if devices else []
    if space_at(container.cwd).kind.startswith(("nfs", "lustre", "gpfs")):
        # The daemon is root, whom a file server lets into no closed folder. So the user enters it.
        entering = ["sh", "-c", 'cd "$0" && exec "$@"', str(container.cwd), *container.argv]
        container = replace(container, cwd=Path("/"), argv=entering)
    user = ["--user", f"{os.getuid()}:{os.getgid()}", "--ulimit", "memlock=-1:-1"]
    signals = ["--env", "TINI_KILL_PROCESS_GROUP=1"]  # or Docker's init would signal only its child
    return _run(container, [*user, *signals, *gpus])


def _podman(container: Container, env: dict[str, str]) -> list[str]:
    gpus = [word for device in _hosts_gpus(env) for word in ("--device", f"nvidia.com/gpu={device}")]
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]  # which a container without root cannot pass
    user = ["--userns", "keep-id"] if os.getuid() else []
    return _run(container, [*user, "--ulimit", f"memlock={most}:{most}", *gpus])


def _run(container: Container, own: list[str]) -> list[str]:
    # The container numbers its GPUs afresh. Ranks meet over the host's network and shared memory.
    return [
        *("run", "--rm", "--init", "--network", "host", "--ipc", "host", "--entrypoint", ""),
        *("--label", f"{LABEL}={container.owner}", "--workdir", str(container.cwd), *own),
        *(word for name in container.variables if name != _DEVICES for word in ("--env", name)),
        *(word for bind in container.binds for word in ("--mount", _mount(bind))),
        *container.options,
        "--",
        container.image,
        *container.argv,
    ]


def _pyxis(container: Container, env: dict[str, str]) -> list[str]:
    if "SLURMD_NODENAME" not in env:
        raise RunyardError("Pyxis runs images only in a Slurm job.")
    for path in (path for bind in container.binds for path in (bind.source, bind.target)):
        if set(",:") & set(str(path)):
            raise RunyardError(f"Pyxis cannot mount {path}, which has a comma or a colon in its name.")
    mounts = [f"{bind.source}:{bind.target}{'' if bind.writable else ':ro'}" for bind in container.binds]
    return [
        *(["--overlap"] if container.has_company else []),
        *("--nodes=1", "--ntasks=1", f"--nodelist={env['SLURMD_NODENAME']}", "--export=ALL"),
        f"--container-image={container.image}",
        f"--container-workdir={container.cwd}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-env={','.join(container.variables)}",
        *container.options,
        *("sh", "-c", _IN_A_STEP, "runyard", env.get(_DEVICES, "all"), *container.argv),
    ]


def _gpus(env: dict[str, str]) -> list[str]:
    if _DEVICES in env:
        return [device for device in env[_DEVICES].split(",") if device]
    return ["all"] if os.path.exists("/proc/driver/nvidia") else []


def _hosts_gpus(env: dict[str, str]) -> list[str]:
    """Slurm's control groups number a job's GPUs from 0, and a container's daemon is outside them."""
    uuids = {}
    if (devices := _gpus(env)) and "SLURM_JOB_ID" in env:
        query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            table = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
            uuids = dict(line.split(", ", 1) for line in table.splitlines() if ", " in line)
    if devices == ["all"] and uuids:
        return list(uuids.values())
    return [uuids.get(device, device) for device in devices]


def _mount(bind: Bind) -> str:
    """Docker's syntax, which Apptainer and Podman share: one line of CSV."""
    fields = ["type=bind", f"source={bind.source}", f"destination={bind.target}"]
    line = io.StringIO()
    csv.writer(line).writerow(fields if bind.writable else [*fields, "readonly"])
    return line.getvalue().removesuffix("\r\n")


RUNTIMES = {
    "apptainer": Runtime("apptainer", _apptainer),
    "docker": Runtime("docker", _docker),
    "podman": Runtime("podman", _podman),
    "pyxis": Runtime("srun", _pyxis),
}

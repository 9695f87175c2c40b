"""Each runtime's command line. Variables pass by name, so that no secret stands in one."""

import csv
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import RunyardError

LABEL = "runyard.attempt"
_DEVICES = "CUDA_VISIBLE_DEVICES"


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
    devices = _gpus(env)
    gpus = ["--gpus", "all" if devices == ["all"] else f'"device={",".join(devices)}"'] if devices else []
    return _run(container, ["--user", f"{os.getuid()}:{os.getgid()}", *gpus])


def _podman(container: Container, env: dict[str, str]) -> list[str]:
    gpus = [word for device in _gpus(env) for word in ("--device", f"nvidia.com/gpu={device}")]
    return _run(container, [*(["--userns", "keep-id"] if os.getuid() else []), *gpus])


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
        *("--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={env['SLURMD_NODENAME']}", "--export=ALL"),
        f"--container-image={container.image}",
        f"--container-workdir={container.cwd}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-env={','.join(container.variables)}",
        *container.options,
        *container.argv,
    ]


def _gpus(env: dict[str, str]) -> list[str]:
    if _DEVICES in env:
        return [device for device in env[_DEVICES].split(",") if device]
    return ["all"] if os.path.exists("/proc/driver/nvidia") else []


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

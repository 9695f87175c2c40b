"""What a submitter hands to its driver on a Ray cluster, and what each run asks of Ray.

Ray keeps and shows a job's command and `runtime_env`, and the home is a record, so neither may hold the
submitter's variables. They go through the home encrypted, under a one-time key that goes through Ray.
The driver deletes the file when it starts, after which the key opens nothing.
"""

import shlex
import sys
from pathlib import Path

import msgspec

from runyard.base.files import write_atomic
from runyard.base.units import format_size
from runyard.spec.job import Job
from runyard.spec.target import Target
from runyard.store.launchers import Launcher
from runyard.store.records import DamagedRecord

KEY_VARIABLE = "RUNYARD_ORDERS_KEY"

Bundle = dict[str, float]
"""Ray's resources, of one node."""


class Payload(msgspec.Struct, kw_only=True):
    target: Target
    attempts: list[tuple[int, int]]  # run and attempt
    watched: list[int]
    env: dict[bytes, bytes]  # as bytes, since a variable need not be UTF-8


def payload_path(launcher: Launcher) -> Path:
    return launcher.path.with_suffix(".orders")


def seal(launcher: Launcher, payload: Payload) -> str:
    """Returns the key."""
    from cryptography.fernet import Fernet  # `plan` works without the extra

    key = Fernet.generate_key()
    write_atomic(payload_path(launcher), Fernet(key).encrypt(msgspec.msgpack.encode(payload)))
    return key.decode()


def unseal(launcher: Launcher, key: str) -> Payload:
    from cryptography.fernet import Fernet, InvalidToken

    path = payload_path(launcher)
    try:
        return msgspec.msgpack.decode(Fernet(key).decrypt(path.read_bytes()), type=Payload)
    except (InvalidToken, ValueError):
        raise DamagedRecord(f"{path} is damaged, or another version of runyard wrote it.") from None


def take(launcher: Launcher) -> bool:
    """The driver accepts the payload, or the submitter takes it back. Only one of them can."""
    try:
        payload_path(launcher).unlink()
    except FileNotFoundError:
        return False
    return True


def bundle_of(job: Job, target: Target, *, has_gpus: bool) -> Bundle:
    wanted, gpus = job.resources, job.gpus_on_cluster(has_gpus=has_gpus or target.gpu_type is not None)
    bundle = {"CPU": wanted.cpus or wanted.processes or 1, "GPU": gpus, "memory": wanted.memory or 0}
    if gpus and target.gpu_type:
        # A node has 1; Ray's own option takes this much.
        bundle[f"accelerator_type:{target.gpu_type}"] = 0.001
    return {name: float(amount) for name, amount in (bundle | target.ray.ray_resources).items() if amount}


def described(bundle: Bundle) -> str:
    return ", ".join(
        f"{format_size(amount)} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in bundle.items()
    )


def python_command(target: Target, module: str, *arguments: str) -> list[str]:
    """One of runyard's processes, after the target's set-up lines."""
    command = [target.python or sys.executable, "-P", "-m", module, *arguments]
    if not target.setup:
        return command
    return ["bash", "-c", "\n".join(["set -e", *target.setup, f"exec {shlex.join(command)}"])]

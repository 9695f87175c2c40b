"""The `Target`: where jobs run, as `--on` names it."""

from typing import Literal

import msgspec

BackendName = Literal["local", "slurm", "ray"]
Runtime = Literal["apptainer", "docker", "podman", "pyxis"]


class Target(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """docs/clusters.md describes each setting. A target is recorded, so it may hold no secret."""

    name: str = "local"
    backend: BackendName = "local"
    mounts: dict[str, str] = {}  # as `--mount` takes them
    container: Runtime | None = None
    container_options: list[str] = []
    # On any cluster:
    python: str | None = None  # None is the submitter's
    setup: list[str] = []  # lines for bash, before anything else
    gpu_type: str | None = None
    # On Slurm:
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    sbatch: list[str] = []
    cpus: int | None = None  # these three are for jobs that do not say
    memory: int | None = None
    time: float | None = None
    save_time: float = 120.0  # between the warning and the time limit
    runs_per_job: int = 1
    runs_at_once: int = 1  # of those
    poll_interval: float = 15.0
    # On Ray:
    address: str | None = None
    autoscaling: bool = False  # nodes that are not up yet may fit a job
    ray_resources: dict[str, float] = {}  # per node

    @property
    def is_local(self) -> bool:
        return self.backend == "local"


LOCAL = Target()

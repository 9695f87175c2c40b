"""The `Target`: where jobs run, as `--on` names it."""

from typing import Any, Literal, NamedTuple

import msgspec

BackendName = Literal["local", "slurm", "ray"]
Runtime = Literal["apptainer", "docker", "podman", "pyxis"]


class SlurmSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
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


class RaySettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    address: str | None = None
    autoscaling: bool = False  # nodes that are not up yet may fit a job
    ray_resources: dict[str, float] = {}  # per node


class SshSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """In front of any backend. docs/ssh.md describes each setting."""

    destination: str = ""  # `ssh:` in runyard.yaml
    folder: str = "~/.local/share/runyard"
    paths: dict[str, str] = {}  # where data of this machine is to be found there
    send_env: list[str] = []
    max_upload: int = 1 << 30
    sync_interval: float = 2.0


class BackendTraits(NamedTuple):
    """What a reader of records must know of a backend, which it never loads."""

    title: str
    # Who may start an attempt again after it was cut short. A scheduler's jobs have tickets.
    requeued_by: Literal["nobody", "launcher", "scheduler"]


_TRAITS: dict[BackendName, BackendTraits] = {
    "local": BackendTraits("this machine", "nobody"),
    "slurm": BackendTraits("Slurm", "scheduler"),
    "ray": BackendTraits("Ray", "launcher"),
}
# Each is a field of `Target`. A backend's own section has the backend's name.
_SECTIONS: dict[str, type[msgspec.Struct]] = {"slurm": SlurmSettings, "ray": RaySettings, "ssh": SshSettings}
_SECTION_OF = {key: name for name, section in _SECTIONS.items() for key in section.__struct_fields__}
_ONLY_ON_CLUSTERS = ("python", "setup")


# Unknown fields are how `records.read` recognises a target that was stored without sections.
class Target(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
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
    slurm: SlurmSettings = SlurmSettings()
    ray: RaySettings = RaySettings()
    ssh: SshSettings = SshSettings()

    @property
    def is_remote(self) -> bool:
        """Whether the backend is behind ssh, with a home of its own."""
        return bool(self.ssh.destination)

    @property
    def is_local(self) -> bool:
        return self.backend == "local" and not self.is_remote

    @property
    def traits(self) -> BackendTraits:
        return _TRAITS[self.backend]

    def takes(self, key: str, value: object) -> bool:
        """Whether a setting of runyard.yaml means anything on this backend."""
        if _SECTION_OF.get(key) == "ssh":
            return self.is_remote
        if key == "gpu_type":
            return self.backend != "local"
        if key in _SECTION_OF:
            return _SECTION_OF[key] == self.backend
        if (key, value) == ("container", "pyxis"):
            return self.backend == "slurm"
        return not (self.is_local and key in _ONLY_ON_CLUSTERS)


LOCAL = Target()


def in_sections(flat: dict[str, Any]) -> dict[str, Any]:
    """`Target`'s fields, from the flat keys of runyard.yaml or of a record of 0.1.0."""
    fields = {key: value for key, value in flat.items() if key in Target.__struct_fields__}
    if isinstance(fields.get("ssh"), str):
        fields["ssh"] = {"destination": fields["ssh"]}
    for key, value in flat.items():
        if section := _SECTION_OF.get(key):
            fields[section] = {**fields.get(section, {}), key: value}
    return fields

"""Fills `<run:output>` and the like into a job's arguments and variables as it starts."""

import functools
import math
from pathlib import Path

from runyard.base.files import write_atomic
from runyard.launch.placement import Placement
from runyard.spec.job import Job
from runyard.spec.run_fields import FIELD
from runyard.spec.template import env_of
from runyard.store.records import RunRecord
from runyard.store.run import Attempt


def with_facts(
    argv: list[str],
    cwd: Path,
    env: dict[str, str],
    job: Job,
    attempt: Attempt,
    record: RunRecord,
    placement: Placement,
) -> list[str]:
    """The arguments with their fields filled. The variables that have any are filled in `env`."""

    @functools.cache
    def fact(name: str) -> str:
        if name == "wandb_config":
            return _wandb_config(attempt)
        known = {
            "output": attempt.run.output_dir,
            "config": attempt.path / "config.json",
            "id": attempt.run.id,
            "name": record.job.name,
            "directory": cwd,
            "gpus": math.ceil(job.resources.gpus or 0),
            "nodes": job.resources.nodes,
            "node_rank": placement.node.rank,
            "leader": placement.leader,
            "port": placement.port,
            "hostfile": attempt.hostfile_path,
        }
        return str(known[name])

    def filled(text: str) -> str:
        return FIELD.sub(lambda match: fact(match[1]), text)

    env |= {name: filled(value) for name, value in env_of(job).items() if FIELD.search(value)}
    return list(map(filled, argv)) if isinstance(job.command, list) else argv


def _wandb_config(attempt: Attempt) -> str:
    import yaml  # only here, since every supervisor loads this module

    path = attempt.path / "wandb-config.yaml"
    entries = {key: {"value": value} for key, value in attempt.request().job.config.items()}
    write_atomic(path, yaml.safe_dump({"wandb_version": 1, **entries}).encode())
    return str(path)

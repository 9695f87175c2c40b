"""Tells a file's format from its content."""

import re
from collections.abc import Collection
from typing import Any

from runyard.spec.dialects.section import texts_in

_NATIVE = {"recipe", "command", "config", "sweep", "resources", "env", "mounts", "needs", "directory"}
_AMULET = {"search", "auth", "target", "environment", "storage", "code", "data", "env_defaults"}
_AMULET_JOB = {"sku", "sku_count", "submit_args", "process_count_per_node", "sla_tier", "aml_mpirun"}
_GRAPHCORE = re.compile(
    r"<<|.*ipus?\b.*|replicas|num.replicas|replication.factor|gradient.accumulation.*|micro.batch.size"
    r"|global.batch.size|device.iterations|batches.per.step",
    re.IGNORECASE,
)


def dialect_of(tree: Any, has_anchors: bool = False) -> str:
    if not isinstance(tree, dict):
        return "native"
    keys = tree.keys()
    if "tasks" in keys and not keys & _NATIVE:
        return "beaker"
    if keys & {"parameters", "method"} and not keys & (_NATIVE - {"command"}):
        is_slip = "command" in keys and not (
            keys & {"program", "run_cap"} or keys >= {"parameters", "method"}
        )
        return "native" if is_slip else "wandb"
    if keys & _NATIVE:
        return "native"
    if "jobs" in keys or "search" in keys:
        return "amulet" if _are_amulet_jobs(tree.get("jobs"), bool(keys & _AMULET)) else "native"
    configs = [value for value in tree.values() if isinstance(value, dict)]
    are_alike = len(configs) > 1 and set.intersection(*map(set, configs)) and not keys & _AMULET
    is_marked = has_anchors or "defaults" in keys or are_alike or _has_graphcore_key(configs)
    if 2 * len(configs) > len(tree) and is_marked:
        return "graphcore"
    return "amulet" if len(keys & _AMULET) > 1 else "native"


def dialect_of_flattened(keys: Collection[str]) -> str:
    """For text without indentation, from the keys of every depth."""
    keys = set(keys)
    if "tasks" in keys:
        return "beaker"
    if keys & {"job_template", *_AMULET_JOB} or ("jobs" in keys and keys & {"environment", "auth", "code"}):
        return "amulet"
    if {"parameters", "method"} <= keys and "sweep" not in keys:
        return "wandb"
    if not keys & {"recipe", "command", "jobs"} and any(map(_GRAPHCORE.fullmatch, keys)):
        return "graphcore"
    return "native"


def _are_amulet_jobs(jobs: Any, beside_amulet_keys: bool) -> bool:
    """Both formats allow a list as `command`: Amulet's holds shell lines, and the native one words."""
    jobs = [job for job in jobs if isinstance(job, dict)] if isinstance(jobs, list) else []
    if any(job.keys() & _AMULET_JOB for job in jobs):
        return True
    if any(job.keys() & (_NATIVE - {"command"}) for job in jobs):
        return False
    commands = [job.get("command") for job in jobs]
    programs = [command[0] for command in commands if isinstance(command, list) and command]
    return (
        beside_amulet_keys
        or any(isinstance(program, str) and re.match(r"[^\s/]+\s", program) for program in programs)
        or any(re.search(r"\$\$\{?(?:AMLT|PT)_", text) for text in texts_in(commands))
    )


def _has_graphcore_key(mappings: list[dict[str, Any]]) -> bool:
    return any(
        _GRAPHCORE.fullmatch(key[:100]) or (isinstance(value, dict) and _has_graphcore_key([value]))
        for mapping in mappings
        for key, value in mapping.items()
    )

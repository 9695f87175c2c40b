"""A run that a recipe's settings call for, such as the one that trains DALL-E's image tokenizer."""

import os
from dataclasses import dataclass

from runyard.spec.values import Tree


@dataclass(frozen=True)
class Prerequisite:
    """What a built-in config's `prerequisite()` returns. An equal run is reused, or else one is started."""

    name: str  # of that run, and of the entry in this one's `needs`
    recipe: str
    config: Tree


def needed_run(name: str) -> str | None:
    """Within a job, the folder of the run that it needs under this name. None while it is being checked."""
    output = os.environ.get(f"RUNYARD_NEED_{name.upper().replace('-', '_')}")
    return os.path.dirname(output.split(os.pathsep)[0]) if output else None

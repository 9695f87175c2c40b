"""A job as a reader hands it over: in the native file's form, not yet expanded or checked."""

from dataclasses import dataclass, field
from pathlib import Path

from runyard.spec.values import Tree

COMMAND_LINE = "command line"
UNSET = "???"  # a config value that the command line must supply


@dataclass
class Draft:
    data: Tree  # native keys; values may be `Spelled`
    directory: Path  # what relative paths in `data` mean
    default_name: str
    dialect: str = "native"
    places: dict[str, str] = field(default_factory=dict)  # `file:line` by dotted key; "" is the whole job
    notes: list[str] = field(default_factory=list)  # what was translated, or has no effect here
    missing: list[str] = field(default_factory=list)  # what `run` still needs; `plan` only lists it
    original: Tree | None = None  # the program that `recipe` stands in for; `config` is then that program's

    def locate(self, key: str) -> str:
        """Where a dotted key, or else its nearest parent, was written."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key, "")

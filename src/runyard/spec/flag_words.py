"""Splits a program's arguments into flags and their values."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from runyard.spec.values import parse_scalar
from runyard.spec.yaml_tree import parse_flow

_FLAG = re.compile(r"--?([A-Za-z_][\w./-]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w./-]*)=(.*)", re.DOTALL)
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


class Flag(NamedTuple):
    name: str  # as `flag_name` gives it; empty for words that belong to no flag
    written: str
    values: list[str]

    @property
    def value(self) -> Any:
        """True for a flag alone, and a list for several values."""
        values = [parse_scalar(text) if (flow := parse_flow(text)) is None else flow for text in self.values]
        return True if not values else values[0] if len(values) == 1 else values


def flag_name(key: str) -> str:
    """One spelling for `--batch-size`, `--batch_size` and `batch-size`."""
    return key.lstrip("-").replace("-", "_")


def split_flags(words: Sequence[str]) -> list[Flag]:
    """Reads `--a 1 2`, `--a=1`, `--a` and Hydra's `a=1`. A negative number is a value."""
    flags: list[Flag] = []
    takes_values = False
    for word in words:
        if match := _FLAG.fullmatch(word):
            takes_values = match[2] is None
            flags.append(
                Flag(flag_name(match[1]), word.partition("=")[0], [] if takes_values else [match[2]])
            )
        elif takes_values:
            flags[-1].values.append(word)
        elif match := _ASSIGNMENT.fullmatch(word):
            flags.append(Flag(flag_name(match[1]), match[1], [match[2]]))
        else:
            flags.append(Flag("", word, []))
    return flags


def truth(text: str) -> bool | None:
    """What the usual spellings of a switch's value mean; None for any other text."""
    return _TRUTHS.get(text.lower())

"""The runs that a user typed into a box, and the shortest way to name some."""

import itertools
from collections.abc import Iterable

from runyard.base.errors import UserError
from runyard.store.home import Home
from runyard.store.run import Run


def named_runs(home: Home, text: str) -> tuple[list[Run], list[str]]:
    """Commas or spaces part the references, unless a name holds them. Each that fails gets a note."""
    found: dict[int, Run] = {}
    failures: list[UserError] = []

    def add(reference: str, separators: tuple[str | None, ...]) -> None:
        try:
            found.update({run.id: run for run in home.select([reference])})
        except UserError as error:
            if not separators:
                failures.append(error)
                return
            parts = [part.strip() for part in reference.split(separators[0]) if part.strip()]
            before = len(found), len(failures)
            for part in parts:
                add(part, separators[1:])
            if separators[0] is None and len(found) == before[0] and len(failures) - before[1] == len(parts):
                failures[before[1] :] = [error]  # more likely one name than several

    add(text.strip(), (",", None))
    if not found:
        raise failures[0] if failures else UserError("name some runs, such as 3, 7-9, s2 or last.")
    return list(found.values()), [f"Left out: {error}" for error in failures[:10]]


def as_references(numbers: Iterable[int]) -> list[str]:
    """Numbers that follow each other become a range."""
    stretches = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    found = []
    for _, pairs in stretches:
        own = [number for _, number in pairs]
        found += [f"{own[0]}-{own[-1]}"] if len(own) > 2 else list(map(str, own))
    return found

"""Choosing runs for `ls` and `table`: by reference, status, tag, name and condition."""

import fnmatch
import functools
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from runyard.cli.completion import runs_argument
from runyard.launch.backend.interface import refresh
from runyard.store.home import Home
from runyard.store.query.select import condition_test
from runyard.store.records import Status
from runyard.store.run import Run
from runyard.store.status import Summary, summarize_all

_STATUSES = [status for group in typing.get_args(Status) for status in typing.get_args(group)]


@dataclass(frozen=True)
class Selection:
    home: Home
    references: tuple[str, ...]
    statuses: tuple[str, ...]
    tags: tuple[str, ...]
    name: str | None
    conditions: tuple[str, ...]

    def runs(self) -> list[Run]:
        """Asks a cluster's scheduler for news first."""
        refresh(self.home)
        return self.home.select(self.references) if self.references else self.home.runs()

    def summaries(self) -> list[Summary]:
        return self.among(summarize_all(self.runs()))

    def among(self, summaries: list[Summary], *, checked: bool = True) -> list[Summary]:
        """Unless `checked`, a condition may name a metric that no run has reported yet."""
        tests = [condition_test(condition, summaries if checked else []) for condition in self.conditions]
        if self.statuses:
            tests.append(lambda summary: summary.state.status in self.statuses)
        if self.tags:
            tests.append(lambda summary: set(self.tags) <= set(summary.tags))
        if (name := self.name) is not None:
            tests.append(lambda summary: fnmatch.fnmatchcase(summary.record.job.name, name))
        for test in tests:
            summaries = list(filter(test, summaries))
        return summaries


def selects_runs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the arguments that choose runs, and passes the function their `Selection`."""

    @runs_argument(required=False)
    @click.option(
        "--status",
        "statuses",
        multiple=True,
        type=click.Choice(_STATUSES),
        help="Only runs with this status.",
    )
    @click.option("--tag", "tags", multiple=True, help="Only runs with this tag.")
    @click.option("--name", metavar="PATTERN", help="Only runs whose name fits, as in 'lr*'.")
    @click.option(
        "--where",
        "--filter",
        "conditions",
        multiple=True,
        metavar="CONDITION",
        help="Only runs that meet this, such as optim.lr=3e-4 or 'valid/loss<2'.",
    )
    @functools.wraps(function)
    def with_runs(
        references: tuple[str, ...],
        statuses: tuple[str, ...],
        tags: tuple[str, ...],
        name: str | None,
        conditions: tuple[str, ...],
        **rest: Any,
    ) -> Any:
        return function(Selection(Home.find(), references, statuses, tags, name, conditions), **rest)

    return with_runs

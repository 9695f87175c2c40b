"""Choosing runs for `ls` and `table`: by reference, status, tag, name and condition."""

import fnmatch
import functools
import typing
from collections.abc import Callable
from typing import Any

import click

from runyard.cli.completion import runs_argument
from runyard.store.home import Home
from runyard.store.records import Status
from runyard.store.selection import condition_test
from runyard.store.status import summarize_all

_STATUSES = [status for group in typing.get_args(Status) for status in typing.get_args(group)]


def selects_runs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the arguments that choose runs, and passes the function their summaries."""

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
        help="Such as optim.lr=3e-4 or 'valid/loss<2'.",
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
        home = Home.find()
        summaries = summarize_all(home.select(references) if references else home.runs())
        tests = [condition_test(condition, summaries) for condition in conditions]
        if statuses:
            tests.append(lambda summary: summary.state.status in statuses)
        if tags:
            tests.append(lambda summary: set(tags) <= set(summary.tags))
        if name is not None:
            tests.append(lambda summary: fnmatch.fnmatchcase(summary.record.job.name, name))
        for test in tests:
            summaries = list(filter(test, summaries))
        return function(summaries, **rest)

    return with_runs

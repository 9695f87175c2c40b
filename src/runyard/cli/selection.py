"""Choosing runs for `ls` and `table`: by reference, status, tag, name and condition."""

import fnmatch
import functools
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import click

from runyard.cli.completion import runs_argument
from runyard.launch.backend.interface import refresh
from runyard.spec.goals import Goal
from runyard.store.home import Home
from runyard.store.query.results import Results, read_goals, read_results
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
    at: str | None
    goals: dict[str, Goal]

    def runs(self) -> list[Run]:
        """Asks a cluster's scheduler for news first."""
        refresh(self.home)
        return self.home.select(self.references) if self.references else self.home.runs()

    def results(self, metrics: Sequence[str] = ()) -> Results:
        return self.among(summarize_all(self.runs()), metrics)

    def among(
        self, summaries: list[Summary], metrics: Sequence[str] = (), *, checked: bool = True
    ) -> Results:
        """Unless `checked`, a condition may name a metric that no run has reported yet."""
        tests: list[Callable[[Summary], bool]] = []
        if self.statuses:
            tests.append(lambda summary: summary.state.status in self.statuses)
        if self.tags:
            tests.append(lambda summary: set(self.tags) <= set(summary.tags))
        if (name := self.name) is not None:
            tests.append(lambda summary: fnmatch.fnmatchcase(summary.record.job.name, name))
        chosen = [summary for summary in summaries if all(test(summary) for test in tests)]
        sweep = self.home.sweep(self.references[0]) if len(self.references) == 1 else None
        rules = sweep.record() if sweep else None
        results = read_results(chosen, self.at, metrics=metrics, goals=self.goals, sweep=rules)
        chosen = results.summaries
        for condition in self.conditions:  # on the values that are shown
            chosen = list(filter(condition_test(condition, summaries if checked else []), chosen))
        return results._replace(summaries=chosen)


def takes_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--at` and `--goal`, and passes the function `at` and `goals` for `read_results`."""
    function = click.option(
        "--goal",
        "goals",
        multiple=True,
        metavar="METRIC=max|min",
        callback=lambda _context, _option, words: read_goals(words),
        help="Whether a metric is best when highest or lowest, if its name does not say.",
    )(function)
    return click.option(
        "--at",
        metavar="last|best|best:METRIC",
        help="Take each run's last values, or those at the step where a validation metric was best.",
    )(function)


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
        help="Only runs that meet this condition, such as optim.lr=3e-4 or 'valid/loss<2'.",
    )
    @takes_values
    @functools.wraps(function)
    def with_runs(
        references: tuple[str, ...],
        statuses: tuple[str, ...],
        tags: tuple[str, ...],
        name: str | None,
        conditions: tuple[str, ...],
        at: str | None,
        goals: dict[str, Goal],
        **rest: Any,
    ) -> Any:
        return function(
            Selection(Home.find(), references, statuses, tags, name, conditions, at, goals), **rest
        )

    return with_runs

"""`--on`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from runyard.base.errors import UserError
from runyard.spec.target import Target
from runyard.store.run import Run


def on_option(default: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    text = f"Where to run: local, slurm, ray, or a target named in runyard.yaml. [default: {default}]"
    return click.option("--on", metavar="TARGET", help=text)


def target_named(name: str, near: Path | None = None, recorded: Target | None = None) -> Target:
    from runyard.spec.target_file import find_target

    return find_target(name, near, recorded)


def target_of(runs: list[Run], name: str | None) -> Target:
    """For runs that go on: the one named, else where they last ran, with today's settings for it."""
    last = {(request := run.latest().request()).target.name: request for run in runs}
    if name is None and len(last) > 1:
        raise UserError(f"these runs last ran on {' and '.join(last)}; choose one with --on.")
    name = name or next(iter(last), "local")
    near = next((Path(request.job.directory) for request in last.values()), None)
    return target_named(name, near, last[name].target if name in last else None)

"""Shell completion."""

from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem, get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, runs and examples.

    \b
    In ~/.bashrc or ~/.zshrc:  eval "$(runyard completion bash)"
    In fish:                   runyard completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer is not None
    print(completer(context.find_root().command, {}, "runyard", "_RUNYARD_COMPLETE").source())


def complete_runs(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from runyard.store.home import Home

    home = Home.find()
    references = ["last", *(sweep.label for sweep in home.sweeps()), *(str(run.id) for run in home.runs())]
    if typed and not typed.isdigit():
        references += {record.job.name for _, record in home.records() if record.job.name.isprintable()}
    return [reference for reference in references if reference.startswith(typed)]


def complete_specs(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from runyard.recipes import examples

    names = [CompletionItem(name) for name in examples() if typed and name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


run_argument = click.argument("reference", metavar="[RUN]", default="last", shell_complete=complete_runs)


def runs_argument(*, required: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    metavar = "RUN..." if required else "[RUN]..."
    return click.argument(
        "references", metavar=metavar, nargs=-1, required=required, shell_complete=complete_runs
    )

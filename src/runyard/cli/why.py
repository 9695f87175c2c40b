"""`why`: the cause, evidence and remedy for a run's ending, or for the faults in a log."""

import os
import shutil
import textwrap
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.cli.completion import complete_runs
from runyard.cli.output import json_option, print_json, visible
from runyard.diagnose import Diagnosis, diagnose_logs, diagnose_run
from runyard.launch.backend.interface import refresh
from runyard.store.home import Home
from runyard.store.run import Run

_INDENT = 10


def _complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    runs = [CompletionItem(reference) for reference in complete_runs(context, parameter, typed)]
    return runs or [CompletionItem(typed, type="file")]


@click.command()
@click.argument("references", metavar="[RUN | LOGFILE...]", nargs=-1, shell_complete=_complete)
@json_option
def why(references: tuple[str, ...], as_json: bool) -> None:
    """Give the cause, evidence and remedy for a run that did not succeed.

    It also reads one job's logs from elsewhere: NCCL, Gloo, PyTorch, Horovod or Open MPI. They may be of any
    size, and gzipped; `-` is standard input.
    """
    diagnosis = _diagnose(references or ("last",))
    if as_json:
        print_json(diagnosis)
    else:
        print(format_diagnosis(diagnosis))


def _diagnose(references: tuple[str, ...]) -> Diagnosis:
    if len(references) == 1 and (run := _run_named(references[0])):
        refresh(Home.of(run))
        return diagnose_run(run)
    for reference in references:
        if os.path.isdir(reference):
            raise UserError(
                f"{reference} is a folder; name the logs in it, as in {Path(reference, '*.log')}."
            )
        if reference != "-" and not os.path.exists(reference):
            raise UserError(f"there is no file {reference}. Give one run, or the log files of one job.")
    return diagnose_logs([Path(reference) for reference in dict.fromkeys(references)])


def _run_named(reference: str) -> Run | None:
    """None if the reference is a log's."""
    folder = Path(os.path.realpath(reference))
    if "/" in reference and folder.name.isdecimal() and os.path.isfile(folder / "run.json"):
        return Run(folder)
    if reference == "-" or ("/" in reference and os.path.exists(reference)):
        return None
    try:
        run = Home.find().run(reference)
    except UserError:
        if os.path.exists(reference):
            return None
        if "/" in reference or Path(reference).suffix[1:].isalpha():
            raise UserError(f"there is no file {reference}, and no run of that name.") from None
        raise
    if os.path.isfile(reference):
        notice(f"This is about run {run.id}. For the file of that name, write ./{reference}")
    return run


def format_diagnosis(diagnosis: Diagnosis) -> str:
    parts = [diagnosis.headline]
    for found in diagnosis.findings:
        evidence = f"\n{' ' * _INDENT}".join(map(visible, found.evidence.split("\n")))
        lines = [_wrapped("Cause", found.cause), "Evidence".ljust(_INDENT) + evidence]
        parts.append("\n".join([*lines, _wrapped("Remedy", found.remedy)]))
    if diagnosis.notes:
        parts.append("\n".join(_wrapped("", note) for note in diagnosis.notes))
    return "\n\n".join(parts)


def _wrapped(label: str, text: str) -> str:
    first = label.ljust(_INDENT) if label else ""
    return textwrap.fill(
        visible(text),
        width=max(60, min(shutil.get_terminal_size().columns, 110)),
        initial_indent=first,
        subsequent_indent=" " * (len(first) or 2),
        break_long_words=False,
        break_on_hyphens=False,
    )

"""`diff`."""

import click

from runyard.base.errors import UserError
from runyard.cli.completion import complete_runs
from runyard.cli.output import cell, format_table, json_option, print_json, visible
from runyard.spec.values import as_text
from runyard.store.home import Home
from runyard.store.query.diff import code_patch, differences
from runyard.store.status import summarize

_PATCH_LINES = 200


@click.command()
@click.argument("first", metavar="RUN", shell_complete=complete_runs)
@click.argument("second", metavar="[RUN]", required=False, shell_complete=complete_runs)
@click.option("--full", is_flag=True, help="Print every changed line of code, however many.")
@json_option
def diff(first: str, second: str | None, full: bool, as_json: bool) -> None:
    """Show how two runs differ in settings, code, data, environment and results.

    With one run, compare it with the run that it was forked from.
    """
    home = Home.find()
    if second is None:
        if (parent := home.run(first).record().parent) is None:
            raise UserError(f"run {first} is not a fork, so name the run to compare it with.")
        first, second = str(parent.id), first
    pair = summarize(home.run(first)), summarize(home.run(second))
    found = differences(*pair)
    if as_json:
        print_json(found)
        return
    rows = []
    for section, pairs in found.items():
        shown = cell if section == "results" else lambda value: visible(as_text(value))
        rows += [[section if pairs else f"{section}: the same", "", ""]]
        rows += [
            [f"  {visible(key)}", *("-" if value is None else shown(value) for value in values)]
            for key, values in pairs.items()
        ]
    print(format_table(["", *(f"run {summary.run.id}" for summary in pair)], rows))
    if patch := code_patch(*pair):
        print(
            "", *(visible(line.expandtabs()) for line in (patch if full else patch[:_PATCH_LINES])), sep="\n"
        )
        if not full and len(patch) > _PATCH_LINES:
            print(f"... and {len(patch) - _PATCH_LINES:,} more lines, which --full prints")

"""`diff`."""

import click

from runyard.base.errors import UserError
from runyard.cli.completion import complete_runs
from runyard.cli.output import cell, format_table, json_option, print_json, visible
from runyard.spec.values import as_text
from runyard.store.home import Home
from runyard.store.query.diff import code_patch, differences, differing_commands, is_data_unknown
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
    commands = differing_commands(*pair, found["settings"])
    unchanged = {"data": "not compared without `inputs`"} if is_data_unknown(*pair) else {}
    rows = []
    for section, pairs in found.items():
        shown = cell if section == "results" else lambda value: visible(as_text(value))
        rows += [[section if pairs else f"{section}: {unchanged.get(section, 'the same')}", "", ""]]
        rows += [
            [f"  {visible(key)}", *("-" if value is None else shown(value) for value in values)]
            for key, values in pairs.items()
            if section != "settings" or key not in commands
        ]
    lines = format_table(["", *(f"run {summary.run.id}" for summary in pair)], rows).split("\n")
    # Commands are too long for columns, so they get lines of their own, below the heading of the settings.
    lines[2:2] = [
        f"  command of run {summary.run.id}: {visible(command or '-')}"
        for both in commands.values()
        for summary, command in zip(pair, both, strict=True)
    ]
    print(*lines, sep="\n")
    if patch := code_patch(*pair):
        print(
            "", *(visible(line.expandtabs()) for line in (patch if full else patch[:_PATCH_LINES])), sep="\n"
        )
        if not full and len(patch) > _PATCH_LINES:
            print(f"... and {len(patch) - _PATCH_LINES:,} more lines, which --full prints")

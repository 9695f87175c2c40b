"""`table`: results for a paper, as Markdown, CSV or LaTeX."""

import sys

import click

from runyard.base.console import notice
from runyard.cli.output import json_option, print_json, visible
from runyard.cli.selection import Selection, selects_runs
from runyard.store.query.table import Layout, build_table
from runyard.store.query.table_text import Format, describe_table, table_text


@click.command()
@selects_runs
@click.option(
    "--metric", "-m", "metrics", multiple=True, metavar="NAME", help="Report this metric. May be repeated."
)
@click.option(
    "--by",
    multiple=True,
    metavar="KEY",
    help="Group by this setting. By default, every setting that differs is used, except seeds.",
)
@click.option("--pivot", metavar="KEY", help="Make a column of each value of this setting.")
@click.option(
    "--versus", metavar="KEY=VALUE", help="Add each row's difference from this baseline, paired by seed."
)
@click.option("--ci", "intervals", is_flag=True, help="Give confidence intervals in place of deviations.")
@click.option(
    "--confidence", type=float, default=0.95, show_default=True, help="The level for --ci and --versus."
)
@click.option("--runs", "with_runs", is_flag=True, help="Add a column with the runs behind each cell.")
@click.option(
    "--format",
    "style",
    type=click.Choice(["markdown", "csv", "latex"]),
    default="markdown",
    show_default=True,
    help="How to write the table.",
)
@click.option("--csv", "as_csv", is_flag=True, help="The same as --format csv.")
@click.option("--latex", "as_latex", is_flag=True, help="The same as --format latex.")
@click.option(
    "--digits",
    type=click.IntRange(0, 17),
    metavar="N",
    help="Decimal places; by default, five significant digits.",
)
@json_option
def table(
    selection: Selection,
    metrics: tuple[str, ...],
    by: tuple[str, ...],
    pivot: str | None,
    versus: str | None,
    intervals: bool,
    confidence: float,
    with_runs: bool,
    style: Format,
    as_csv: bool,
    as_latex: bool,
    digits: int | None,
    as_json: bool,
) -> None:
    """Group runs by their settings, and give each metric's mean, deviation and count over the seeds.

    Only runs that are done count. The deviation is the sample standard deviation, and the seeds that
    failed or diverged are named.
    """
    layout = Layout(
        metrics=metrics, by=by, pivot=pivot, versus=versus, intervals=intervals, confidence=confidence
    )
    built = build_table(selection.results(metrics), layout)
    for warning in built.warnings:
        notice(f"warning: {visible(warning)}")
    if as_json:
        print_json(describe_table(built))
    else:
        style = "csv" if as_csv else "latex" if as_latex else style
        sys.stdout.write(table_text(built, style, digits=digits, with_runs=with_runs))

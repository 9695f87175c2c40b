"""`table`: results for a paper, as Markdown, CSV or LaTeX."""

import re
from collections.abc import Callable
from typing import Any

import click

from runyard.base.console import notice
from runyard.base.errors import UserError, did_you_mean
from runyard.cli.output import cell, json_option, print_csv, print_json, visible
from runyard.cli.selection import Selection, selects_runs
from runyard.spec.values import as_text, flatten
from runyard.store.query.describe import varying_settings
from runyard.store.query.seeds import (
    RunGroup,
    Statistic,
    group_runs,
    headline_metrics,
    is_seed,
    metric_names,
    with_origins,
)
from runyard.store.query.select import check_key, sort_key

_PARTS, _NO_RESULT = ("mean", "std", "count"), (None, None, 0)
_FAILED = ("failed", "lost")
_UNFINISHED = ("queued", "running", "interrupted", "cancelled", "stopped")
_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end it would be read as an option
    "*": "{*}",
}


@click.command()
@selects_runs
@click.option(
    "--metric", "-m", "metrics", multiple=True, metavar="NAME", help="Report this metric. May be repeated."
)
@click.option(
    "--by", multiple=True, metavar="KEY", help="Group by this setting; by default, all that differ but seeds."
)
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
    style: str,
    as_csv: bool,
    as_latex: bool,
    digits: int | None,
    as_json: bool,
) -> None:
    """Group runs by their settings, and give each metric's mean, deviation and count over the seeds.

    Only runs that are done count. The deviation is the sample standard deviation, and the seeds that
    failed are named.
    """
    if not (summaries := selection.summaries()):
        raise UserError("there are no runs to put in a table.")
    for name in set(metrics) - set(known := metric_names(summaries)):
        raise UserError(f"no run has the metric '{name}'. {did_you_mean(name, known)}")
    for key in by:
        check_key(key, summaries)
    keys = list(by) or with_origins(
        summaries, [key for key in varying_settings(summaries) if not is_seed(key)]
    )
    groups = sorted(
        group_runs(summaries, keys), key=lambda group: list(map(sort_key, group.settings.values()))
    )
    names = list(metrics) or headline_metrics(summaries, 4)
    _warn_of_mixtures(groups)
    if as_json:
        print_json([_describe(group, names) for group in groups])
    elif as_csv or style == "csv":
        header = [
            *keys,
            *(f"{name} {part}" for name in names for part in _PARTS),
            "failed",
            "failed seeds",
            "unfinished",
        ]
        print_csv(header, [_csv_row(group, names) for group in groups])
    elif as_latex or style == "latex":
        header, *rows = _text_rows(groups, keys, names, digits, _latex, r" $\pm$ ")
        print(f"\\begin{{tabular}}{{{'l' * len(keys)}{'r' * (len(header) - len(keys))}}}\n\\hline")
        print(" & ".join(header) + " \\\\\n\\hline", *(" & ".join(row) + r" \\" for row in rows), sep="\n")
        print("\\hline\n\\end{tabular}")
    else:
        header, *rows = _text_rows(groups, keys, names, digits, _markdown, " ± ")
        widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, ["-" * width for width in widths], *rows):
            print(f"| {' | '.join(map(str.ljust, row, widths))} |")


def _text_rows(
    groups: list[RunGroup],
    keys: list[str],
    names: list[str],
    digits: int | None,
    escape: Callable[[str], str],
    plus_minus: str,
) -> list[list[str]]:
    def number(value: float) -> str:
        return cell(value) if digits is None else f"{value:.{digits}f}"

    def result(found: Statistic | None, done: int) -> str:
        if found is None:
            return "-"
        text = plus_minus.join(number(value) for value in (found.mean, found.deviation) if value is not None)
        return text if found.runs == done else f"{text} (n={found.runs})"

    has_unfinished = any(group.having(*_UNFINISHED) for group in groups)
    rows = [[escape(text) for text in (*keys, *names, "n", "failed", *["unfinished"] * has_unfinished)]]
    for group in groups:
        done, failed = len(group.having("done")), _failed_seeds(group)
        rows.append(
            [
                *(escape("-" if value is None else as_text(value)) for value in group.settings.values()),
                *(result(group.statistic(name), done) for name in names),
                str(done),
                escape(f"{len(failed)} ({', '.join(failed)})" if failed else "0"),
                *[str(len(group.having(*_UNFINISHED)))] * has_unfinished,
            ]
        )
    return rows


def _csv_row(group: RunGroup, names: list[str]) -> list[Any]:
    results = [part for name in names for part in (group.statistic(name) or _NO_RESULT)]
    failed = _failed_seeds(group)
    return [
        *group.settings.values(),
        *results,
        len(failed),
        ", ".join(failed),
        len(group.having(*_UNFINISHED)),
    ]


def _describe(group: RunGroup, names: list[str]) -> dict[str, Any]:
    return {
        "settings": group.settings,
        "metrics": {
            name: dict(zip(_PARTS, group.statistic(name) or _NO_RESULT, strict=True)) for name in names
        },
        "runs": [summary.run.id for summary in group.runs],
        "failed": _failed_seeds(group),
    }


def _failed_seeds(group: RunGroup) -> list[str]:
    labels = []
    for summary in group.having(*_FAILED):
        seeds = [as_text(value) for key, value in flatten(summary.record.job.config).items() if is_seed(key)]
        labels.append(f"seed {'/'.join(seeds)}" if seeds else f"run {summary.run.id}")
    return labels


def _warn_of_mixtures(groups: list[RunGroup]) -> None:
    """A mean over seeds misleads if its runs differ in anything else, or repeat a seed."""
    for group in groups:
        done = group.having("done")
        records = [summary.record for summary in done]
        faults = [key for key in varying_settings(done) if not is_seed(key)]
        faults += ["code"] * (
            len({as_text([item.code and item.code.digest, item.job.command]) for item in records}) > 1
        )
        faults += ["data"] * (len({as_text(item.data) for item in records}) > 1)
        numbers = ", ".join(str(item.id) for item in records[:12])
        if faults:
            notice(f"warning: one row averages runs that differ in {visible(', '.join(faults))}: {numbers}")
        elif len({as_text(item.job.config) for item in records}) < len(records):
            notice(f"warning: one row counts the same settings and seed more than once: {numbers}")


def _markdown(text: str) -> str:
    return re.sub(r"[\\|*`<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"\\{match[0]}", visible(text))


def _latex(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in visible(text))

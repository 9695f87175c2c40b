"""`plot` and `report`."""

import dataclasses
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import write_atomic
from runyard.base.readers import narrowest, readers_of
from runyard.base.units import count, format_size
from runyard.cli.completion import runs_argument
from runyard.cli.output import visible
from runyard.cli.selection import takes_values
from runyard.spec.goals import Goal
from runyard.store.home import Home
from runyard.store.run import Run
from runyard.ui.chart import MOST_SMOOTHING, Chart, Curves, Entry, Options
from runyard.ui.curves import check_metrics
from runyard.ui.figure import KINDS, Look, legend_labels, read_range, read_size
from runyard.ui.palette import x_unit
from runyard.ui.reader import Reader

_USUAL_CHARTS = 2
_output_path = click.Path(dir_okay=False, path_type=Path)


def _draws_curves(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that shape curves, and passes the function `options` and `log`."""

    @click.option(
        "--metric", "-m", "metrics", multiple=True, metavar="NAME", help="Draw this metric. May be repeated."
    )
    @click.option(
        "--x",
        "-x",
        "axis",
        type=click.Choice(["step", "time", "tokens"]),
        default="step",
        show_default=True,
        help="The horizontal axis.",
    )
    @click.option(
        "--smooth",
        type=click.FloatRange(0, MOST_SMOOTHING),
        default=0,
        metavar="SHARE",
        help="Take a moving average over this share of each curve, such as 0.05.",
    )
    @click.option("--log", is_flag=True, help="Use a logarithmic scale for the values.")
    @click.option(
        "--seeds", is_flag=True, help="Draw runs that differ only in their seeds as a mean with a band."
    )
    @functools.wraps(function)
    def with_options(metrics: tuple[str, ...], axis: Any, smooth: float, seeds: bool, **rest: Any) -> Any:
        if not smooth >= 0:  # click's range lets NaN through
            raise UserError("--smooth must be a number.")
        return function(options=Options(metrics=metrics, axis=axis, smoothing=smooth, seeds=seeds), **rest)

    return with_options


@click.command()
@runs_argument(required=False)
@_draws_curves
@click.option(
    "--output",
    "-o",
    type=_output_path,
    metavar="FILE",
    help="Write a .pdf, .svg or .png, or the data as .csv.",
)
@click.option("--title", help="A heading for the figure.")
@click.option("--xlabel", "x_label", metavar="TEXT", help="The name of the horizontal axis.")
@click.option("--ylabel", "y_label", metavar="TEXT", help="The name of the vertical axis.")
@click.option("--xlim", default=":", metavar="LOW:HIGH", help="The steps, seconds or tokens to show.")
@click.option("--ylim", default=":", metavar="LOW:HIGH", help="The values to show. Either end may be empty.")
@click.option("--size", metavar="WxH", help="The file's size: 3.3x2.5 in inches, or 8.5x6cm.")
@click.option("--legend", metavar="TEMPLATE", help="Name the lines by settings, as in '{method}, lr {lr}'.")
@click.option(
    "--label", "names", multiple=True, metavar="TEXT", help="Name the next line. Repeat it for each one."
)
@click.option("--legend-title", metavar="TEXT", help="A heading for the legend.")
def plot(
    references: tuple[str, ...],
    options: Options,
    log: bool,
    output: Path | None,
    xlim: str,
    ylim: str,
    size: str | None,
    legend: str | None,
    names: tuple[str, ...],
    **texts: str | None,
) -> None:
    """Draw the curves of runs, by default the last one's, in the terminal or to a file."""
    if output is not None:
        _check_output(output, *(f".{kind}" for kind in KINDS), ".csv")
    elif size is not None:
        raise UserError("--size sets the size of a figure in a file, so it needs -o FILE.")
    shown: dict[str, Any] = {name: text and visible(text) for name, text in texts.items()}
    look = Look(
        size=read_size(size) if size else None, x_range=read_range(xlim), y_range=read_range(ylim), **shown
    )
    home = Home.find()
    runs = _runs(home, references or ("last",))
    reader, options = Reader(home), dataclasses.replace(options, span=look.x_range)
    found = _curves(reader, runs, options)
    labels = legend_labels(found, reader.summaries(runs) if legend is not None else {}, legend, names)
    if output is None:
        print(_in_text(found, labels, look, log=log))
        return
    if output.suffix.lower() == ".csv":
        content = "".join(reader.curves_csv(found, labels, options)).encode()
    else:
        from runyard.ui import picture

        content = picture.draw(found, labels, output.suffix[1:].lower(), log=log, look=look)
    write_atomic(output, content, narrowest(readers_of(run.path, output) for run in runs))
    notice(f"Wrote {output}.")


@click.command()
@runs_argument(required=True)
@_draws_curves
@click.option(
    "--output",
    "-o",
    type=_output_path,
    default="report.html",
    show_default=True,
    metavar="FILE",
    help="The file to write.",
)
@click.option("--title", help="The heading; by default, the runs as you named them.")
@takes_values
def report(
    references: tuple[str, ...],
    options: Options,
    log: bool,
    output: Path,
    title: str | None,
    at: str | None,
    goals: dict[str, Goal],
) -> None:
    """Write one HTML file that needs no server: results, curves, settings, findings and samples."""
    from runyard.ui.report import report

    _check_output(output, ".html", ".htm")
    home = Home.find()
    runs = sorted(home.select(references), key=lambda run: run.id)
    sweeps = [sweep for reference in dict.fromkeys(references) if (sweep := home.sweep(reference))]
    title = title or (f"Run {runs[0].id}" if len(runs) == 1 else f"Runs {', '.join(references)}")
    content = report(Reader(home), runs, sweeps, options, log=log, title=title, at=at, goals=goals).encode()
    write_atomic(output, content, narrowest(readers_of(run.path, output) for run in runs))
    notice(f"Wrote {output}: {count(len(runs), 'run')}, {format_size(len(content))}.")


def losses_in_text(run: Run) -> str:
    """A run's training and validation loss in one chart."""
    found = Reader(Home.of(run)).curves([run], Options(metrics=("train/loss", "valid/loss")))
    lines = [line for chart in found.charts for line in chart.lines]
    for entry, line in enumerate(lines):
        line.entry = entry
    found.legend = [Entry(chart.metric, [run.id]) for chart in found.charts]
    found.charts = [Chart("loss", lines)]
    return _in_text(found, legend_labels(found, {}), Look(), log=False)


def _runs(home: Home, references: tuple[str, ...]) -> list[Run]:
    try:
        return home.select(references)
    except UserError as error:
        if len(references) > 1 and "/" in references[-1]:
            raise UserError(f"{error} A metric goes after -m.") from None
        raise


def _curves(reader: Reader, runs: list[Run], options: Options) -> Curves:
    found = reader.curves(runs, dataclasses.replace(options, most_charts=_USUAL_CHARTS))
    check_metrics(options.metrics, found)
    found.charts = [chart for chart in found.charts if chart.lines]
    if not found.charts:
        raise UserError(
            f"there is nothing to draw. {' '.join(found.notes) or 'No metric has been reported.'}"
        )
    for note in found.notes:
        notice(f"note: {visible(note)}")
    if not options.metrics and (more := found.metrics[_USUAL_CHARTS:]):
        notice(visible(f"With -m, also: {', '.join(more[:20])}{', ...' if more[20:] else ''}"))
    for chart in found.charts:
        chart.metric = visible(chart.metric)
    return found


def _in_text(found: Curves, labels: list[str], look: Look, *, log: bool) -> str:
    from runyard.ui.terminal import draw

    columns, rows = shutil.get_terminal_size()
    size = (
        max(30, min(columns, 120)),
        max(12, min(20, (rows - 2) // len(found.charts) - len(found.legend) - 2)),
    )
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    charts = [
        draw(one, labels, x_unit(found), size, log=log, colour=colour, look=look) for one in found.charts
    ]
    return "\n\n".join([*filter(None, [look.title]), *charts])


def _check_output(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise UserError(f"the name of {path} must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise UserError(f"there is no folder {path.parent}.")

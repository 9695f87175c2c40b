"""python -m bench [step] [sample] [loss] [tokenize] [launcher]: measure runyard on an idle machine."""

from pathlib import Path

import click

from bench import launcher, peak, sampling, time_to_loss, tokenizing, trainer_step

_SHAKESPEARE = Path(__file__).parents[2] / "shared/data/tinyshakespeare/input.txt"
_ROWS = ("step", "sample", "loss", "tokenize", "launcher")


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(_ROWS))
@click.option(
    "--pairs", type=click.IntRange(1), help="Alternating pairs. [default: 5 for step and sample, else 3]"
)
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    default=_SHAKESPEARE,
    help="The input.txt of tinyshakespeare.",
)
@click.option("--megabytes", type=click.IntRange(1), default=1000, show_default=True, help="To tokenize.")
def main(rows: tuple[str, ...], pairs: int | None, text: Path, megabytes: int) -> None:
    """Measure the given rows, or all of them, and print the ratios."""
    rows = rows or _ROWS
    if "step" in rows:
        trainer_step.report(pairs or 5, peak.report())
    if "sample" in rows:
        sampling.report(pairs or 5)
    if "loss" in rows:
        time_to_loss.report(text, pairs or 3)
    if "tokenize" in rows:
        tokenizing.report(text, megabytes)
    if "launcher" in rows:
        launcher.report(pairs or 3)


main()

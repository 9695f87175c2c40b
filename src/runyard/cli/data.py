"""The `data` commands: prepare, check and make training data."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.base.units import count, format_size
from runyard.cli.output import json_option, print_json, visible
from runyard.cli.plan import JobCommand, takes_a_plan
from runyard.spec.target import Target

if TYPE_CHECKING:
    from runyard.plan.planner import Plan

_sources = click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
_field = click.option(
    "--field", default="text", show_default=True, help="The column or JSON field with the text."
)
_encoding = click.option(
    "--encoding", default="utf-8", show_default=True, help="The encoding of text, CSV and JSON files."
)
_dtype = click.option(
    "--dtype",
    type=click.Choice(["uint16", "uint32", "int32", "int64"]),
    help="The type of the ids in a .bin or .npy file without a header.",
)


@click.group()
def data() -> None:
    """Convert, inspect and make data files."""


@data.command(short_help="Write text or tokens to one token file.")
@_sources
@click.argument("target")
@click.option(
    "--tokenizer",
    default="gpt2",
    show_default=True,
    help="gpt2, bytes, a tokenizer.json, or a Hugging Face name or folder.",
)
@_field
@_encoding
@_dtype
@click.option("--no-separator", is_flag=True, help="Put no end-of-text token between documents.")
@click.option("--force", is_flag=True, help="Replace TARGET if it exists.")
def convert(
    sources: tuple[str, ...],
    target: str,
    tokenizer: str,
    field: str,
    encoding: str,
    dtype: str | None,
    no_separator: bool,
    force: bool,
) -> None:
    """Write the tokens of files, folders, globs or URLs to one token file.

    TARGET's ending chooses the format: .tok16, .tok32, .bin, .npz or .tfrecords.
    """
    from runyard.data import convert as conversion
    from runyard.data.formats import output_format

    if is_url(target):
        raise UserError(f"TARGET must be a local file, not {target}. Write it here and then upload it.")
    output_format(path := Path(target))
    if path.exists() and not force:  # a shell glob with no target after it ends in one of the sources
        raise UserError(f"{path} exists. Choose another TARGET, or add --force to replace it.")
    reading = conversion.Reading(
        tokenizer_name=tokenizer, field=field, encoding=encoding, dtype=dtype, separates=not no_separator
    )
    tokens = conversion.convert(conversion.source_files(sources), path, reading)
    click.echo(f"{path}: {tokens:,} tokens, {format_size(path.stat().st_size)}")


@data.command(short_help="Write all tokens as one record of a .tfrecords file.")
@_sources
@click.argument("folder")
def export(sources: tuple[str, ...], folder: str) -> None:
    """Write all tokens as one record to FOLDER/NAME.tfrecords, as main_gpt2.py's --export_dataset does."""
    from runyard.data.convert import Reading, export_dataset, source_files

    if is_url(folder):
        raise UserError(f"FOLDER must be local, not {folder}. Write it here and then upload it.")
    path = export_dataset(source_files(sources), Path(folder), Reading())
    click.echo(f"{path}: {format_size(path.stat().st_size)}")


@data.command()
@_sources
@_field
@_encoding
@_dtype
@click.option(
    "--vocab-size", type=click.IntRange(1), help="Fail if a token file has an id that is too large."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
def inspect(
    sources: tuple[str, ...],
    field: str,
    encoding: str,
    dtype: str | None,
    vocab_size: int | None,
    as_json: bool,
) -> None:
    """Read data files to the end, and say what they hold."""
    import json

    from runyard.data.convert import Reading, describe, source_files

    reading = Reading(field=field, encoding=encoding, dtype=dtype)
    described = [describe(file, reading, vocab_size) for file in source_files(sources)]
    if as_json:
        click.echo(json.dumps(described, indent=1))
        return
    for facts in described:
        click.echo(f"{facts.pop('path')} ({facts.pop('format')}, {format_size(facts.pop('bytes'))})")
        for name, value in facts.items():
            shown = f"{value:,}" if isinstance(value, int) else json.dumps(value, ensure_ascii=False)
            click.echo(f"  {name.replace('_', ' '):<12} {shown}")


@data.command(cls=JobCommand, short_help="Show what a job would train on.")
@takes_a_plan
@click.option(
    "--count",
    "-n",
    "most",
    default=3,
    show_default=True,
    type=click.IntRange(0),
    help="How many samples to show.",
)
@click.option("--split", default="train", show_default=True, type=click.Choice(["train", "valid", "test"]))
@json_option
def preview(made: "Plan", _target: Target, most: int, split: str, as_json: bool) -> None:
    """Read a recipe's data here as `run` would with the same arguments, and show its first samples.

    In a conversation, the tokens that are trained on are between ⟦ and ⟧. A sweep's first job is read.
    """
    from runyard.launch.job.prepare import needs_code, with_starting_run
    from runyard.launch.job.worker import call_worker
    from runyard.spec.template import env_of
    from runyard.store.home import Home

    if made.jobs[0].recipe is None:
        raise UserError("this job is a command, which reads its own data. Only a recipe's data can be shown.")
    job = with_starting_run(made.jobs[0], Home.find())
    request = {"recipe": job.recipe, "config": job.config, "count": most, "split": split}
    code_in = Path(job.directory) if needs_code(job) else None
    found = call_worker("preview", request, code_in=code_in, env=env_of(job))
    if as_json:
        print_json(found)
        return
    is_pair = job.config.get("objective") == "dpo"
    for sample in found["samples"]:
        for title, text in _sequences(sample, is_pair):
            click.secho(f"--- {visible(title)}".rstrip(), bold=True)
            click.echo(text)
    sizes = [f"{size:,} {name}" for name, size in found["sizes"].items() if size]
    dropped = [
        f"{count(rows, 'row')} dropped because {why}" for why, rows in found.get("dropped", {}).items()
    ]
    click.echo("\n".join(["", f"Samples: {', '.join(sizes)}", *dropped]))


def _sequences(sample: dict[str, Any], is_pair: bool) -> list[tuple[str, str]]:
    """Each one's title and text."""
    if "value" in sample:
        return [("", visible(sample["value"]))]
    shown = []
    for number, sequence in enumerate(sample["sequences"]):
        side = (", chosen", ", rejected")[number] if is_pair else ""
        title = (
            f"{sample['place']}{side}: {sum(sequence['trained'])} of {len(sequence['ids'])} tokens trained"
        )
        text = ""
        for part in sequence["parts"]:
            lines = "\n".join(map(visible, part["text"].split("\n")))
            text += click.style(f"⟦{lines}⟧", fg="green") if part["trained"] else lines
        shown.append((title, text))
    return shown


@data.command(short_help="Draw captioned pictures of coloured shapes.")
@click.argument("folder")
@click.option(
    "--count", default=10_000, show_default=True, type=click.IntRange(1, 10**6), help="How many pictures."
)
@click.option("--size", default=32, show_default=True, type=click.IntRange(32, 1024), help="Pixels a side.")
@click.option(
    "--seed",
    default=0,
    show_default=True,
    type=click.IntRange(0),
    help="The same seed gives the same pictures.",
)
@click.option(
    "--all-pairs", is_flag=True, help="Also draw the four colour and shape pairs that are held out."
)
def shapes(folder: str, count: int, size: int, seed: int, all_pairs: bool) -> None:
    """Draw pictures of coloured shapes into a new FOLDER, each with its caption in a .txt file."""
    from runyard.data.files import new_folder
    from runyard.data.pictures.shapes import PAIRS, USUAL, shape_files

    if is_url(folder):
        raise UserError(f"FOLDER must be local, not {folder}. Write it here and then upload it.")
    with new_folder(Path(folder).resolve()) as draft:
        for name, content in shape_files(count, size, seed, PAIRS if all_pairs else USUAL):
            (draft / name).write_bytes(content)
    click.echo(f"{folder}: {count:,} captioned pictures of {size} x {size} pixels")

"""`data convert`, `data inspect` and `data shapes`: prepare, check and make training data."""

from pathlib import Path

import click

from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.base.units import format_size

_sources = click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
_field = click.option(
    "--field", default="text", show_default=True, help="The column or JSON field with the text."
)
_encoding = click.option("--encoding", default="utf-8", show_default=True, help="Of text, CSV and JSON.")
_dtype = click.option(
    "--dtype",
    type=click.Choice(["uint16", "uint32", "int32", "int64"]),
    help="Of the ids in a .bin or .npy file without a header.",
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

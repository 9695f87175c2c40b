"""The options of `runyard sample`, which each recipe declares as a dataclass. Loads without torch."""

import dataclasses
import math
import os
import sys
import tempfile
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import click
from click.core import ParameterSource

from runyard.base.errors import UserError

if TYPE_CHECKING:
    from runyard.data.pictures.read import Pixels


def option(default: Any, help: str = "", *, flag: str | None = None, **arguments: Any) -> Any:
    """A field with its line of help. `arguments` are `click.Option`'s, such as a `type` with a range."""
    return dataclasses.field(default=default, metadata={"flag": flag, "click": {"help": help, **arguments}})


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """Each field of a subclass is an option: text, a number, a switch, a `Path`, or a tuple to repeat it."""

    separator: ClassVar[str] = "\n"  # printed between results

    seed: int = option(0, "The same seed gives the same results.", type=click.IntRange(0, 2**63 - 1))
    given: frozenset[str] = frozenset()  # the fields that the command line set

    @classmethod
    def click_options(cls) -> list[click.Parameter]:
        hints = typing.get_type_hints(cls)
        return [
            _declared(field, hints[field.name]) for field in dataclasses.fields(cls) if field.name != "given"
        ]

    @classmethod
    def parse(cls, words: Sequence[str], folder: Path) -> Self:
        """Relative paths start at `folder`."""
        command = click.Command("sample", params=cls.click_options(), add_help_option=False)
        try:
            context = command.make_context("sample", list(words))
        except click.UsageError as error:
            flags = ", ".join(parameter.opts[0] for parameter in command.params)
            known = f" This run's recipe takes {flags}." if isinstance(error, click.NoSuchOption) else ""
            raise UserError(error.format_message() + known) from None
        values: dict[str, Any] = {}
        for parameter in command.params:
            name = parameter.name or ""
            if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                value = context.params[name]
                if isinstance(value, float) and not math.isfinite(value):
                    raise UserError(f"{parameter.opts[0]} must be a finite number.")
                values[name] = folder / value if isinstance(value, Path) and str(value) != "-" else value
        return cls(**values, given=frozenset(values))


@dataclass(frozen=True, kw_only=True)
class Sampling(SampleOptions):
    """The options for continuing a text."""

    separator: ClassVar[str] = f"\n{'-' * 40}\n"

    prompt: str = option("", "The text to continue.")
    length: int = option(200, "Tokens to add.", type=click.IntRange(1))
    count: int = option(1, "How many samples.", type=click.IntRange(1))
    temperature: float = option(0.8, "0 takes the likeliest token.", type=click.FloatRange(0))
    top_k: int | None = option(
        None, "Draw from only this many of the likeliest tokens.", type=click.IntRange(0)
    )
    top_p: float = option(
        1.0,
        "Draw from only the likeliest tokens whose probabilities add up to this.",
        type=click.FloatRange(0, 1, min_open=True),
    )


@dataclass(frozen=True, kw_only=True)
class PictureOptions(SampleOptions):
    """For a recipe whose `sample` returns `Picture`s."""

    out: Path = option(Path("pictures"), "The folder for the PNG files. Nothing in it is replaced.")

    @classmethod
    def parse(cls, words: Sequence[str], folder: Path) -> Self:
        options = super().parse(words, folder)
        out = folder / options.out
        nearest = next(path for path in (out, *out.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"--out: {nearest} is not a folder that can be written to.")
        return dataclasses.replace(options, out=out)


@dataclass(frozen=True)
class Picture:
    """A result of `sample` that is written as a PNG file, and shown on a contact sheet under its label."""

    label: str
    pixels: "Pixels"


def input_lines(path: Path | None) -> list[str]:
    """The lines of a text file, without their ends. None or `-` is standard input."""
    from runyard.data.text import read_text  # needs numpy, which `sample --help` must not wait for

    if path is None or str(path) == "-":
        return _piped_lines(sys.stdin.buffer.read(), "standard input")
    try:
        if not os.path.isfile(path):
            return _piped_lines(path.read_bytes(), str(path))
        text = "".join(read_text(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    return text.removesuffix("\n").split("\n") if text else []


def _piped_lines(content: bytes, name: str) -> list[str]:
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(content)
        copy.flush()
        try:
            return input_lines(Path(copy.name))
        except UserError as error:
            raise UserError(str(error).replace(copy.name, name)) from None


def _declared(field: "dataclasses.Field[Any]", hint: Any) -> click.Option:
    kind = next((member for member in typing.get_args(hint) if member is not type(None)), hint)
    inferred: dict[str, Any] = {"type": kind, "multiple": typing.get_origin(hint) is tuple}
    if kind is bool:
        inferred = {"is_flag": True}
    elif kind is Path:
        inferred["type"] = click.Path(path_type=Path, allow_dash=True, readable=False)
    elif typing.get_origin(hint) is typing.Literal:
        inferred["type"] = click.Choice(typing.get_args(hint))
    flag = field.metadata.get("flag") or f"--{field.name.replace('_', '-')}"
    arguments = {"default": field.default, "show_default": bool(field.default), **inferred}
    return click.Option([flag, field.name], **{**arguments, **field.metadata.get("click", {})})

"""The options of `runyard sample` for a sentence VAE. Loads without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import click

from runyard.base.errors import UserError
from runyard.recipes.optimus.lines import tidy
from runyard.train.sampling import Sampling, option

Task = Literal["prior", "reconstruction", "interpolation", "analogy", "encoding"]

_DECODING = {"length", "temperature", "top_k", "top_p", "seed"}
_TAKES: dict[Task, set[str]] = {
    "prior": {"count", *_DECODING},
    "reconstruction": {"prompt", "input", "count", *_DECODING},
    "interpolation": {"prompt", "to", "steps", *_DECODING},
    "analogy": {"prompt", "input", "minus", "plus", "degree", "count", *_DECODING},
    "encoding": {"prompt", "input", "encode", "out"},
}


@dataclass(frozen=True, kw_only=True)
class LatentOptions(Sampling):
    separator: ClassVar[str] = "\n"

    prompt: str = option("", "A sentence to encode. With none, codes are drawn from the prior.")
    input: Path | None = option(
        None, "A file of sentences, one a line, in place of --prompt; - reads a pipe."
    )
    to: str = option("", "Interpolate from --prompt to this sentence.")
    steps: int = option(10, "Of the interpolation, which has one more sentence.", type=click.IntRange(1))
    minus: str = option("", "For an analogy: subtract this sentence's code.")
    plus: str = option("", "For an analogy: add this sentence's code.")
    degree: float = option(1.0, "The multiple of --plus less --minus that is added.")
    encode: bool = option(False, "Give each sentence's code, and decode nothing.")
    out: Path | None = option(None, "With --encode: write the codes to this .npy file.")
    length: int = option(200, "The most tokens in a sentence.", type=click.IntRange(1))
    count: int = option(1, "Draws from the prior, or decodings of each code.", type=click.IntRange(1))
    temperature: float = option(
        1.0,
        "Decoding is greedy unless this, --top-k or --top-p is given, or --count repeats a code.",
        type=click.FloatRange(0),
        show_default=False,
    )

    def __post_init__(self) -> None:
        task, given = self.task, self.given
        if unused := sorted(given - _TAKES[task]):
            what = "draws from the prior" if task == "prior" else task
            raise UserError(f"--{unused[0].replace('_', '-')} has no effect on {what}.")
        for name in sorted(given & {"prompt", "to", "minus", "plus"}):
            if not tidy(getattr(self, name)):
                raise UserError(f"--{name} is empty; give it a sentence.")
        if self.prompt and self.input:
            raise UserError("--prompt and --input both give the sentences; keep one.")
        if task != "prior" and not (self.prompt or self.input):
            raise UserError(f"{task} needs --prompt{'' if task == 'interpolation' else ' or --input'}.")
        if task == "analogy" and not (self.minus and self.plus):
            raise UserError("an analogy needs both --minus and --plus.")
        if self.out is not None and self.out.suffix != ".npy":
            raise UserError(
                f"--out writes NumPy's format, so its name must end in .npy, and {self.out.name} does not."
            )

    @property
    def task(self) -> Task:
        if self.encode:
            return "encoding"
        if "to" in self.given:
            return "interpolation"
        if self.given & {"minus", "plus"}:
            return "analogy"
        return "reconstruction" if self.given & {"prompt", "input"} else "prior"

    @property
    def is_greedy(self) -> bool:
        repeats_a_code = self.count > 1 and self.task != "prior"
        return not (repeats_a_code or self.given & {"temperature", "top_k", "top_p"})

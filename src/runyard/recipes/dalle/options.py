"""The options of `runyard sample` for a text-to-image model. Loads without torch."""

from dataclasses import dataclass
from pathlib import Path

import click

from runyard.base.errors import UserError
from runyard.train.sampling import PictureOptions, input_lines, option

_PRIMED_SHARE = 0.4375  # 14 rows of 32, as in the paper


@dataclass(frozen=True, kw_only=True)
class Drawing(PictureOptions):
    prompt: tuple[str, ...] = option((), "What to draw. For several, repeat it or put | between them.")
    input: Path | None = option(None, "A file of prompts, one a line, in place of --prompt; - reads a pipe.")
    count: int = option(8, "Pictures for each prompt.", type=click.IntRange(1))
    temperature: float | None = option(
        None, "0 takes the likeliest token.  [default: the run's eval.temperature]", type=click.FloatRange(0)
    )
    top_k: int | None = option(
        None, "Draw from only this many of the likeliest tokens; 0 is all.", type=click.IntRange(0)
    )
    threshold: float | None = option(
        None,
        "The original's --top_k: the share of all text and image tokens that is dropped, such as 0.99.",
        type=click.FloatRange(0, 1),
    )
    top_p: float | None = option(
        None,
        "Draw from only the likeliest tokens whose probabilities add up to this.",
        type=click.FloatRange(0, 1, min_open=True),
    )
    image: Path | None = option(None, "Begin with the top of this picture, and draw the rest.")
    keep: int | None = option(
        None, "How many of its tokens to begin with.  [default: 7 in 16]", type=click.IntRange(1)
    )

    def __post_init__(self) -> None:
        if self.input and self.prompt:
            raise UserError("--prompt and --input both give the prompts; keep one.")
        if not (self.input or "".join(self.prompt).replace("|", "").strip()):
            raise UserError("say what to draw, as in: --prompt 'a red circle above a blue square'")
        if self.top_k is not None and self.threshold is not None:
            raise UserError("--top-k and --threshold both limit the choice of tokens; keep one.")
        if self.keep is not None and self.image is None:
            raise UserError("--keep has no effect without --image.")

    def prompts(self) -> list[str]:
        lines = input_lines(self.input) if self.input else "|".join(self.prompt).split("|")
        if not (prompts := [" ".join(line.split()) for line in lines if line.strip()]):
            raise UserError(f"there are no prompts in {self.input}.")
        return prompts

    def kept(self, cells: int) -> int:
        if self.keep is not None and self.keep >= cells:
            raise UserError(f"--keep must be below {cells}, the number of tokens in a picture.")
        return int(_PRIMED_SHARE * cells) if self.keep is None else self.keep


def top_k_at(threshold: float, classes: int) -> int:
    """The original counts the text tokens too, although a picture's positions never emit them."""
    return max(int((1 - threshold) * classes), 1)

"""The options of `runyard sample` for a model that answers questions. Loads without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import click

from runyard.base.errors import UserError
from runyard.train.sampling import SampleOptions, option


@dataclass(frozen=True, kw_only=True)
class QuestionOptions(SampleOptions):
    image: Path = option(None, "The picture to ask about.")
    prompt: str = option("", "The question.")
    count: int = option(5, "How many answers, the likeliest first.", type=click.IntRange(1))

    @classmethod
    def parse(cls, words: Sequence[str], folder: Path) -> Self:
        options = super().parse(words, folder)
        if "image" not in options.given or not options.prompt.strip():
            raise UserError("give a picture and a question, as in: --image cat.jpg --prompt 'What is this?'")
        if not options.image.is_file():
            raise UserError(f"--image: there is no file {options.image}.")
        return options

"""Draws pictures for captions, with the cached decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runyard.data.pictures.read import Pixels
from runyard.nn.decoding import generate
from runyard.recipes.dalle.config import DalleModel, Evaluation
from runyard.recipes.dalle.image_tokens import ImageTokens
from runyard.recipes.dalle.model import Dalle
from runyard.recipes.dalle.text import CaptionTokenizer

_CACHED_NUMBERS, _CACHED_ON_GPU = 2**28, 2**30  # keys and values, which decide the batch
_MOST_ROWS = 512


@dataclass(frozen=True)
class Painter:
    model: Dalle
    shape: DalleModel
    text: CaptionTokenizer
    image_tokens: ImageTokens
    choice: Evaluation  # how tokens are drawn

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def paint(
        self, captions: Sequence[str], seeds: Sequence[int], beginning: Tensor | None = None
    ) -> list[Pixels]:
        """One picture for each caption and seed, whatever else is in the batch.

        `beginning`, (1, T), holds the first tokens of every picture.
        """
        shape, context = self.shape, self.model.context
        per_row = 2 * shape.layers * shape.heads * shape.head_size * context
        room = _CACHED_ON_GPU if self.device.type == "cuda" else _CACHED_NUMBERS
        rows = min(max(1, room // per_row), _MOST_ROWS)
        pictures: list[Pixels] = []
        for start in range(0, len(captions), rows):
            given = torch.tensor(self.text.inputs(captions[start : start + rows], shape.text_length))
            if beginning is not None:
                given = torch.cat([given, beginning.expand(len(given), -1)], 1)
            given = given.to(self.device)
            drawn = generate(
                self.model,
                given,
                context + 1 - given.shape[1],
                seed=seeds[start : start + rows],
                temperature=self.choice.temperature,
                top_k=self.choice.top_k,
                top_p=self.choice.top_p,
            )
            pictures.extend(
                self.image_tokens.decode(torch.cat([given[:, shape.text_length + 1 :], drawn], 1))
            )
        return pictures

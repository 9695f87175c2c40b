"""One transformer over a caption's tokens and then a picture's, row by row.

B batch, T positions, D width. A sequence is the start token, the caption and the picture; `text` below is the
first two of those. In a mask, True means "may attend".

The attention patterns are masks. Folding the axial rows into the batch saves only 8% of a block on a CPU,
which does not pay for a second kind of attention.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runyard.nn.architecture import BlockShape
from runyard.nn.blocks import Block, BlockCache
from runyard.nn.loss import linear_cross_entropy
from runyard.recipes.dalle.config import DalleModel, Pattern

_CONVOLUTION_REACH = 2  # cells each way: a window of 5 x 5


@dataclass(frozen=True)
class Vocabulary:
    """What the two tokenizers decide."""

    text_rows: int  # the text tokenizer's size, and a padding token for each position
    codes: int
    grid: int  # tokens a side


def attention_mask(pattern: Pattern, text: int, grid: int) -> Tensor:
    """(T, T) over the inputs, which lack the picture's last cell."""
    cells = torch.arange(-text, grid * grid - 1)
    rows, columns = cells // grid, cells % grid
    up, across = (rows[:, None] - rows).abs(), (columns[:, None] - columns).abs()
    near = {
        "full": up >= 0,
        "axial_row": up == 0,
        "axial_col": across == 0,
        "conv_like": torch.maximum(up, across) <= _CONVOLUTION_REACH,
    }[pattern]
    return (near | (cells < 0)).tril()


def starting_scale(layer: int) -> float:
    """Of layer scale, by the layer's own number from 1."""
    return 0.1 if layer <= 18 else 1e-5 if layer <= 24 else 1e-6


class Embed(nn.Module):
    def __init__(self, shape: DalleModel, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.text = nn.Embedding(vocabulary.text_rows, shape.width)
        self.text_positions = nn.Embedding(shape.text_length + 1, shape.width)
        self.image = nn.Embedding(vocabulary.codes, shape.width)
        self.rows = nn.Embedding(vocabulary.grid, shape.width)
        self.columns = nn.Embedding(vocabulary.grid, shape.width)

    def forward(self, tokens: Tensor) -> Tensor:
        """The inputs of whole sequences, whose last token is only a target."""
        return self.part(tokens[:, :-1], 0)

    def part(self, tokens: Tensor, start: int) -> Tensor:
        """(B, T, D) for the tokens from position `start` on. The position says which table an id is from."""
        length = self.text_positions.num_embeddings
        split, first_cell = max(0, length - start), max(0, start - length)
        text, image = tokens[:, :split], tokens[:, split:]
        cells = (self.rows.weight[:, None] + self.columns.weight).flatten(0, 1)
        return torch.cat(
            [
                self.text(text) + self.text_positions.weight[start : start + text.shape[1]],
                self.image(image) + cells[first_cell : first_cell + image.shape[1]],
            ],
            1,
        )


class PatternBlock(Block):
    def __init__(self, shape: BlockShape, mask: Tensor | None) -> None:
        """The mask is causal by itself. Without one, attention is full."""
        super().__init__(dataclasses.replace(shape, causal=mask is None))
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, x: Tensor, cache: BlockCache | None = None) -> Tensor:  # type: ignore[override]
        start = 0 if cache is None else cache.attention.length
        end = start + x.shape[1]
        mask: Any = self.mask
        return super().forward(x, cache, None if mask is None else mask[start:end, :end])


class Head(nn.Module):
    """A position predicts either text or a cell, so each has its own logits and the others are never made."""

    def __init__(self, shape: DalleModel, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.text_length = shape.text_length
        self.norm = nn.LayerNorm(shape.width)
        self.text = nn.Linear(shape.width, vocabulary.text_rows)
        self.image = nn.Linear(shape.width, vocabulary.codes)

    def forward(self, x: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        sizes = [self.text_length, x.shape[1] - self.text_length]
        (text, image), targets = self.norm(x).split(sizes, 1), tokens[:, 1:].split(sizes, 1)
        return {
            "text_loss": linear_cross_entropy(text, self.text.weight, targets[0], self.text.bias),
            "image_loss": linear_cross_entropy(image, self.image.weight, targets[1], self.image.bias),
        }


class Dalle(nn.Module):
    def __init__(self, shape: DalleModel, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.context = shape.text_length + vocabulary.grid**2
        self.embed = Embed(shape, vocabulary)
        self.blocks = nn.ModuleList(_block(shape, vocabulary.grid, layer) for layer in range(shape.layers))
        self.head = Head(shape, vocabulary)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        """The summed losses of whole sequences."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x, tokens)

    def new_cache(self, capacity: int) -> list[BlockCache]:
        return [BlockCache(capacity) for _ in self.blocks]

    def next_logits(self, tokens: Tensor, cache: list[BlockCache] | None) -> Tensor:
        """Over the codes, for the cell after `tokens`. With the cache, they hold the whole caption."""
        x = self.embed.part(tokens, cache[0].attention.length if cache else 0)
        for index, block in enumerate(self.blocks):
            x = block(x, cache[index] if cache else None)
        return self.head.image(self.head.norm(x[:, -1]))


def _block(shape: DalleModel, grid: int, layer: int) -> PatternBlock:
    pattern = shape.attention[layer % len(shape.attention)]
    block = BlockShape(
        width=shape.width,
        heads=shape.heads,
        attention_width=shape.heads * shape.head_size,
        qkv_bias=False,
        activation="geglu",
        sandwich_norm=shape.sandwich_norm,
        layer_scale=starting_scale(layer + 1),
        attention_output_dropout=shape.dropout
        if shape.attention_dropout is None
        else shape.attention_dropout,
        activation_dropout=shape.dropout if shape.mlp_dropout is None else shape.mlp_dropout,
    )
    return PatternBlock(
        block, None if pattern == "full" else attention_mask(pattern, shape.text_length + 1, grid)
    )

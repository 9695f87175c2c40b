"""Trains the autoencoder that turns pictures into tokens. Torch is imported only where a model is needed.

`psnr` is in dB over all held-back pixels. `code_usage` is the share of codes that those pictures use, and
`code_perplexity` is the effective number of codes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.pictures.read import Pixels, load_square, png_bytes
from runyard.data.pictures.sheets import contact_sheet
from runyard.recipes.common.picture_splits import read_splits, set_apart
from runyard.recipes.image_tokenizer.config import ImageTokenizerConfig
from runyard.train.batches import Batch, Draw
from runyard.train.config import SPLITS
from runyard.train.recipe import Recipe, Row
from runyard.train.sampling import Picture, PictureOptions, option
from runyard.train.weights.source import Source

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import nn

    from runyard.nn.models.image_autoencoder import ImageAutoencoder

_PREVIEWS = 16


@dataclass(frozen=True, kw_only=True)
class RoundTrip(PictureOptions):
    image: Path | None = option(None, "The picture to turn into tokens and back.")

    def __post_init__(self) -> None:
        if self.image is None:
            raise UserError("name a picture to turn into tokens and back, as in: --image photo.jpg")
        if "seed" in self.given:
            raise UserError("--seed has no effect: an image tokenizer draws nothing at random.")


class ImageTokenizerRecipe(Recipe[ImageTokenizerConfig]):
    Config = ImageTokenizerConfig
    Options = RoundTrip
    bf16_weights = True
    fixed_shapes = True
    pure_batches = True

    def __init__(self, config: ImageTokenizerConfig, source: Source | None = None) -> None:
        super().__init__(config, source)
        self.pixels: dict[str, Pixels] = {}
        shape = config.model.model_dump()
        if source is not None:
            _check_inherited(shape, source, self.assets)
        self.assets["image_tokenizer"] = {"kind": "fsq", "shape": shape}

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        data = self.config.data
        found = read_splits(data, self.splits_to_read(splits), captioned=data.captioned)
        for warning in () if data.captioned else found.warnings:  # the run that needs the captions warns
            notice(f"warning: {warning}")
        for split, images in found.splits.items():
            if split == "train" and data.max_images is not None and len(images) > data.max_images:
                _, images = set_apart(images, data.max_images)
            if len(images) and split in splits:
                self.pixels[split] = images.pixels(data.image_size)
        return {images.key: f"sha256:{images.digest}" for images in found.read}

    def size(self, split: str) -> int:
        return len(self.pixels.get(split, ()))

    def step_limit(self) -> int | None:
        epochs = self.config.data.max_epochs
        return None if epochs is None else math.ceil(epochs * self.steps_per_epoch())

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        size = self.config.data.image_size
        side = min(size, self.config.data.crop * self.config.model.patch)
        crops = []
        for index, row in enumerate(draw.ids):
            top, left = draw.generator(index).integers(size - side + 1, size=2) if side < size else (0, 0)
            crops.append(self.pixels["train"][row, top : top + side, left : left + side])
        tokens = len(draw) * (side // self.config.model.patch) ** 2
        return Batch({"pixels": np.stack(crops)}, tokens, {"loss": len(draw) * side * side * 3})

    def build_model(self) -> nn.Module:
        from runyard.nn.models.image_autoencoder import ImageAutoencoder

        return ImageAutoencoder(**self.config.model.model_dump())

    def evaluate(self, draw: Draw, model: nn.Module) -> list[Row]:
        pixels = self.pixels[draw.stream][list(draw.ids)]
        tokens, restored = _round_trip(model, pixels)
        error = int(np.square(restored.astype(np.int32) - pixels).sum())
        uses = np.bincount(tokens.ravel(), minlength=self.config.model.codes)
        return [{"error": error, "values": pixels.size, "uses": uses}]

    def summarize(self, rows: list[Row]) -> dict[str, float]:
        # One level wrong in one pixel is the least error that counts, which keeps the PSNR finite.
        error = max(1, sum(row["error"] for row in rows)) / sum(row["values"] for row in rows)
        uses = np.sum([row["uses"] for row in rows], axis=0)
        shares = uses[uses > 0] / uses.sum()
        return {
            "loss": error / 127.5**2,
            "psnr": 10 * math.log10(255**2 / error),
            "code_usage": len(shares) / len(uses),
            "code_perplexity": math.exp(-(shares * np.log(shares)).sum()),
        }

    def previews(self, model: nn.Module) -> Mapping[str, str | bytes]:
        pixels = np.array(self.pixels["valid"][:: -(-self.size("valid") // _PREVIEWS)])
        pairs = zip(pixels, _round_trip(model, pixels)[1], strict=True)
        return {"sheet": png_bytes(contact_sheet([("before, after", pair) for pair in pairs]))}

    def sample(self, model: nn.Module, options: RoundTrip) -> list[Picture]:
        assert options.image is not None
        pixels = load_square(options.image, self.config.data.image_size)
        return [Picture("before", pixels), Picture("after", _round_trip(model, pixels[None])[1][0])]


def _check_inherited(shape: dict[str, Any], source: Source, assets: dict[str, Any]) -> None:
    """Tensors of one shape serve several numbers of codes, so loading them would not tell."""
    if "image_tokenizer" not in assets or "text_size" in assets:
        raise UserError(f"{source.name} was not trained by the image_tokenizer recipe.")
    saved = assets["image_tokenizer"]["shape"]
    source.check_settings((f"model.{key}", value, saved.get(key)) for key, value in shape.items())


def _round_trip(model: nn.Module, pixels: Pixels) -> tuple[NDArray[np.int64], Pixels]:
    import torch

    autoencoder = cast("ImageAutoencoder", model)
    tokens = autoencoder.encode(torch.tensor(pixels, device=next(model.parameters()).device))
    return tokens.cpu().numpy(), autoencoder.decode(tokens).cpu().numpy()

"""The settings of the `image_tokenizer` recipe. Loads without torch or numpy."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from runyard.optim.schedules import Schedule
from runyard.recipes.common.picture_config import ImageData, TokenizerModel, check_patch
from runyard.train.config import Fraction, ModelConfig, OptimConfig, OptimizerName, RecipeConfig


class TokenizerData(ImageData):
    captioned: bool = False
    """Take only the pictures that have captions, as `dalle` does."""
    max_images: PositiveInt | None = 10_000
    """Train on at most this many pictures, which are kept decoded in the cache."""
    max_epochs: PositiveFloat | None = 200
    """Cut the run's length to this many passes over a small set."""
    crop: PositiveInt = 8
    """Train on squares of this many tokens a side, cut at random from larger pictures."""


class Autoencoder(TokenizerModel, ModelConfig):
    pass


class TokenizerOptim(OptimConfig):
    name: OptimizerName = "muon"
    lr: NonNegativeFloat = 0.004
    schedule: Schedule = "trapezoid"
    beta2: Fraction = 0.99


class ImageTokenizerConfig(RecipeConfig):
    optim: TokenizerOptim = Field(default_factory=TokenizerOptim)
    data: TokenizerData = Field(default_factory=TokenizerData)
    model: Autoencoder = Field(default_factory=Autoencoder)

    @model_validator(mode="after")
    def _whole_patches(self) -> Self:
        check_patch(self.data.image_size, self.model.patch)
        return self

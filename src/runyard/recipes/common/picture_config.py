"""The settings that the recipes for pictures share. Loads without torch or numpy."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from runyard.spec.settings import Encoding, Settings
from runyard.train.config import DataConfig


class ImageData(DataConfig):
    shapes: Annotated[int, Field(ge=2, le=10**6)] | None = None
    """Without `data.train`, draw this many captioned pictures of shapes and train on those."""
    image_size: Annotated[int, Field(ge=1, le=4096)] = 256
    """Each picture is cut to a square and scaled to this many pixels a side."""
    skip_bad_images: bool = False
    """List the pictures that cannot be read and leave them out, in place of refusing the run."""
    max_held_back_images: PositiveInt | None = 500
    """The most pictures that `data.valid_fraction` holds back."""
    encoding: Encoding = "utf-8"
    """Of the captions' .txt files."""

    @model_validator(mode="after")
    def _shapes_can_be_seen(self) -> Self:
        if self.shapes and not self.train and self.image_size < 32:
            raise ValueError("the drawn shapes need data.image_size=32 or more")
        return self


class TokenizerModel(Settings):
    patch: PositiveInt = 16
    """Each token stands for a square of this many pixels a side."""
    codes: Annotated[int, Field(ge=4, le=2**16)] = 1024
    """How many different tokens there are: a power of two."""
    width: PositiveInt = 128
    """Channels of the encoder and the decoder."""
    layers: NonNegativeInt = 2
    """Residual blocks in each of them."""

    @field_validator("codes")
    @classmethod
    def _power_of_two(cls, codes: int) -> int:
        if codes.bit_count() != 1:
            raise ValueError(f"{codes} is not a power of two, such as 512 or 1024")
        return codes


def check_patch(image_size: int, patch: int) -> None:
    if image_size % patch:
        raise ValueError(f"data.image_size={image_size} must be a multiple of the tokenizer's patch, {patch}")

"""The settings of the `umt` recipe, checked against each other. Loads without torch or numpy."""

from typing import Self

from pydantic import model_validator

from runyard.recipes.umt import consistency
from runyard.recipes.umt.settings import UMTSettings


class UMTConfig(UMTSettings):
    @model_validator(mode="after")
    def _consistent(self) -> Self:
        consistency.check(self)
        return self

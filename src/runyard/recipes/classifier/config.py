"""The settings of the `classifier` recipe. Loads without torch or numpy."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from runyard.spec.settings import Encoding
from runyard.train.config import DataConfig, Fraction, ModelConfig, RecipeConfig


class ClassifierData(DataConfig):
    text: str = "text"
    """The column with the text."""
    second_text: str | None = None
    """The column with the other text of a pair, such as a hypothesis."""
    label: str = "label"
    """The column with the class, as a name or a whole number."""
    encoding: Encoding = "utf-8"
    """Of the data files. A byte-order mark overrides it."""
    valid_fraction: Fraction = 0.1
    """Without `valid`, the share of each class that is held back, by its texts; 0 for no validation."""

    @property
    def text_columns(self) -> list[str]:
        return [self.text] if self.second_text is None else [self.text, self.second_text]

    @model_validator(mode="after")
    def _label_is_no_input(self) -> Self:
        if self.label.casefold() in map(str.casefold, self.text_columns):
            raise ValueError(
                f"data.label is '{self.label}', which is also the column of the text. Name the labels' column"
            )
        return self


class ClassifierModel(ModelConfig):
    context: Annotated[int, Field(ge=8)] = 512
    """The most tokens of a text that are read. The model's own limit lowers it."""


class ClassifierConfig(RecipeConfig):
    data: ClassifierData = Field(default_factory=ClassifierData)
    model: ClassifierModel = Field(default_factory=ClassifierModel)

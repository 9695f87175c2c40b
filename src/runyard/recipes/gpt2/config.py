"""The settings of the `gpt2` recipe. Loads without torch or numpy."""

import dataclasses
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from runyard.nn.architecture import Activation, Architecture, Norm, Positions
from runyard.train.config import DataConfig, Fraction, ModelConfig, RecipeConfig

BPE_SIZE = 4096

# The vocabulary is left out, since it follows from the tokenizer.
SHAPE_DEFAULTS = {
    field.name: field.default for field in dataclasses.fields(Architecture) if field.name != "vocab_size"
}


class TextData(DataConfig):
    tokenizer: Literal["chars", "bytes", "bpe", "gpt2"] | None = None  # None follows train.init_from
    vocab_size: Annotated[int, Field(ge=257, le=2**24)] | None = None  # of `bpe`; None is BPE_SIZE
    encoding: str = "utf-8"
    max_held_back_tokens: Annotated[int, Field(ge=2)] | None = 250_000

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError(f"'{encoding}' is not an encoding such as utf-8, cp1252 or latin-1") from None
        return encoding

    @model_validator(mode="after")
    def _size_is_for_bpe(self) -> Self:
        if self.vocab_size is not None and self.tokenizer != "bpe":
            raise ValueError("data.vocab_size sizes a tokenizer that is trained; add data.tokenizer=bpe")
        return self


class GPTModel(ModelConfig):
    """None follows `train.init_from`. Without that, it becomes GPT-2 117M's value."""

    layers: PositiveInt | None = None
    width: PositiveInt | None = None
    heads: PositiveInt | None = None
    context: PositiveInt | None = None
    positions: Positions | None = None
    norm: Norm | None = None
    qk_norm: bool | None = None
    activation: Activation | None = None
    token_shift: bool | None = None
    bias: bool | None = None
    tie_embeddings: bool | None = None
    dropout: Fraction = 0.0

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width is None or self.heads is None:
            return self
        if self.width % self.heads:
            raise ValueError(f"model.width={self.width} must be a multiple of model.heads={self.heads}")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise ValueError(
                f"rotary positions need an even head size, but model.width={self.width} over "
                f"model.heads={self.heads} is {self.width // self.heads}"
            )
        return self


class GPT2Config(RecipeConfig):
    data: TextData = Field(default_factory=TextData)
    model: GPTModel = Field(default_factory=GPTModel)

    @model_validator(mode="before")
    @classmethod
    def _defaults_from_scratch(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        train, data, model = (values.get(section, {}) for section in ("train", "data", "model"))
        if not all(isinstance(section, dict) for section in (train, data, model)) or train.get("init_from"):
            return values
        unset = {key: default for key, default in SHAPE_DEFAULTS.items() if model.get(key) is None}
        tokenizer = "gpt2" if data.get("tokenizer") is None else data["tokenizer"]
        return {**values, "model": {**model, **unset}, "data": {**data, "tokenizer": tokenizer}}

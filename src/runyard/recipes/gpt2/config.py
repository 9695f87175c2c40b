"""The settings of the `gpt2` recipe. Loads without torch or numpy."""

import dataclasses
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from runyard.nn.architecture import Activation, Architecture, Norm, Positions
from runyard.recipes.gpt2.estimate import parameter_count, peak_memory
from runyard.spec.settings import Settings
from runyard.train.config import DataConfig, Encoding, Fraction, ModelConfig, RecipeConfig
from runyard.train.memory import Estimate

BPE_SIZE = 4096

# The vocabulary is left out, since it follows from the tokenizer.
SHAPE_DEFAULTS = {
    field.name: field.default for field in dataclasses.fields(Architecture) if field.name != "vocab_size"
}


class TextData(DataConfig):
    tokenizer: Literal["chars", "bytes", "bpe", "gpt2"] | None = None  # None follows train.init_from
    vocab_size: Annotated[int, Field(ge=257, le=2**24)] | None = None  # of `bpe`; None is BPE_SIZE
    encoding: Encoding = "utf-8"
    field: str = "text"  # of JSON Lines and Parquet
    max_held_back_tokens: Annotated[int, Field(ge=2)] | None = 250_000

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
    vocab_size: Annotated[int, Field(ge=2, le=2**24)] | None = None  # None follows the tokenizer
    dropout: Fraction = 0.0
    embedding_dropout: Fraction | None = None  # these three: None is `dropout`
    attention_dropout: Fraction | None = None
    residual_dropout: Fraction | None = None
    freeze_embeddings: bool = False
    scale_by_in: bool | None = None  # setting either of these two gives main_gpt2.py's initial weights
    scale_by_depth: bool | None = None

    def dropout_on(self, place: Literal["embedding", "attention", "residual"]) -> float:
        own = getattr(self, f"{place}_dropout")
        return self.dropout if own is None else own

    def shape(self, vocab_size: int) -> Architecture:
        """For a model whose sizes are all set."""
        return Architecture(vocab_size=vocab_size, **{key: getattr(self, key) for key in SHAPE_DEFAULTS})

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


class Evaluation(Settings):
    stride: PositiveInt | None = (
        None  # between the starts of windows; None scores every token, without overlap
    )


class GPT2Config(RecipeConfig):
    data: TextData = Field(default_factory=TextData)
    model: GPTModel = Field(default_factory=GPTModel)
    eval: Evaluation = Field(default_factory=Evaluation)

    can_pipeline = True

    def estimate(self, precision: str | None = None) -> Estimate | None:
        """Without a `precision`, `auto` is the one that takes more memory."""
        model, data, train = self.model, self.data, self.train
        if None in (model.layers, model.width, model.heads, model.context):
            return None
        sizes = {"gpt2": Architecture.vocab_size, "bytes": 256}
        vocab_size = model.vocab_size or sizes.get(data.tokenizer or "")
        likely = {"chars": 128, "bpe": data.vocab_size or BPE_SIZE}.get(
            data.tokenizer or "", Architecture.vocab_size
        )
        given = {key: value for key in SHAPE_DEFAULTS if (value := getattr(model, key)) is not None}
        shape = Architecture(vocab_size=vocab_size or likely, **given)
        samples = min(
            train.batch_size,
            1 if train.micro_batch_size == "auto" else train.micro_batch_size or train.batch_size,
        )
        chosen = precision or train.precision
        memory = max(
            peak_memory(
                shape, self, samples, precision=each, drops_attention=model.dropout_on("attention") > 0
            )
            for each in (("fp32", "bf16") if chosen == "auto" else (chosen,))
        )
        return Estimate(parameter_count(shape) if vocab_size else None, memory, samples)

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

"""The settings of the `gpt2` recipe. Loads without torch or numpy."""

import dataclasses
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from runyard.nn.architecture import Activation, Architecture, Norm, Positions
from runyard.recipes.gpt2.estimate import parameter_count, peak_memory
from runyard.spec.settings import Encoding, Settings
from runyard.train.config import DataConfig, Fraction, ModelConfig, RecipeConfig
from runyard.train.memory import Estimate

BPE_SIZE = 4096

# The vocabulary is left out, since it follows from the tokenizer.
SHAPE_DEFAULTS = {
    field.name: field.default for field in dataclasses.fields(Architecture) if field.name != "vocab_size"
}


class TextData(DataConfig):
    tokenizer: Literal["chars", "bytes", "bpe", "gpt2"] | None = None
    """`null` follows `train.init_from`, and without that is `gpt2`. `bpe` is trained on the data."""
    vocab_size: Annotated[int, Field(ge=257, le=2**24)] | None = None
    """Of `bpe`. `null` is 4096."""
    encoding: Encoding = "utf-8"
    """Of text files."""
    field: str = "text"
    """The column that holds the text, in CSV, TSV, JSON and Parquet."""
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """Of the ids in a `.bin` or `.npy` file without a header. `null` is uint16 for `.bin`."""
    max_held_back_tokens: Annotated[int, Field(ge=2)] | None = 250_000
    """The most that `valid_fraction` may take."""

    @model_validator(mode="after")
    def _size_is_for_bpe(self) -> Self:
        if self.vocab_size is not None and self.tokenizer != "bpe":
            raise ValueError("data.vocab_size sizes a tokenizer that is trained; add data.tokenizer=bpe")
        return self


class GPTModel(ModelConfig):
    """None follows `train.init_from`. Without that, it becomes GPT-2 117M's value."""

    layers: PositiveInt | None = None
    """Blocks. As with every size here, `null` follows `train.init_from`, or else GPT-2 117M."""
    width: PositiveInt | None = None
    """Of the embeddings and of each block."""
    heads: PositiveInt | None = None
    """Of attention."""
    context: PositiveInt | None = None
    """Tokens in a window."""
    positions: Positions | None = None
    """A learned table, or rotary positions in attention."""
    norm: Norm | None = None
    """Layer norm, or RMS norm without a gain."""
    qk_norm: bool | None = None
    """Whether queries and keys are normalized."""
    activation: Activation | None = None
    """Of the feed-forward layers."""
    token_shift: bool | None = None
    """Whether half of each branch's input comes from the token before."""
    ngrams: Annotated[int, Field(ge=1, le=16)] | None = None
    """Above 1, each token's input also has embeddings of the n-grams that end in it, up to this length."""
    ngram_rows: PositiveInt | None = None
    """Of the table into which those n-grams are hashed. `null` is 16384."""
    bias: bool | None = None
    """Whether linear layers and norms have biases."""
    tie_embeddings: bool | None = None
    """Whether the output layer is the token table."""
    vocab_size: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """`null` follows the tokenizer."""
    dropout: Fraction = 0.0
    """The rate in all three places below."""
    embedding_dropout: Fraction | None = None
    """`null` is `dropout`."""
    attention_dropout: Fraction | None = None
    """On the attention weights. `null` is `dropout`."""
    residual_dropout: Fraction | None = None
    """On each branch's output. `null` is `dropout`."""
    freeze_embeddings: bool = False
    """Whether the token and position tables stay as they are."""
    scale_by_in: bool | None = None
    """Divides initial weights by the root of their inputs. Setting it gives main_gpt2.py's start."""
    scale_by_depth: bool | None = None
    """Divides the feed-forward outputs' initial weights by the root of the depth, likewise."""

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
    stride: PositiveInt | None = None
    """Tokens between the starts of windows. `null` scores every token, without overlap."""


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
        wanted = 1 if train.micro_batch_size == "auto" else train.micro_batch_size
        samples = min(train.batch_size, wanted or self.parallel.default_micro_batch(train.batch_size))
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

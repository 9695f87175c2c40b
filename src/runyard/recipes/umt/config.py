"""The settings of the `umt` recipe. Loads without torch or numpy."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from runyard.recipes.umt import consistency
from runyard.recipes.umt.optimizer_strings import parse_optimizer
from runyard.recipes.umt.schedules import Weight, weight_points
from runyard.spec.settings import IsPath, PathText, Settings
from runyard.train.config import (
    DataConfig,
    Encoding,
    Fraction,
    ModelConfig,
    OptimConfig,
    Paths,
    RecipeConfig,
    TrainConfig,
)

MAX_LANGUAGES = 9  # each takes one of the dictionary's special tokens


def _split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _checked_weight(weight: Weight) -> Weight:
    weight_points(weight)
    return weight


Names = Annotated[list[str], BeforeValidator(_split_commas)]
"""A list, or `en,fr`."""
LossWeight = Annotated[Weight, AfterValidator(_checked_weight)]


class Splits(Settings):
    train: Paths | None = None
    valid: Paths | None = None
    test: Paths | None = None


class PreTranslated(Settings):
    source: Paths  # made by a machine
    target: Paths


class TranslationData(DataConfig):
    """In `train`, `valid`, `test` and `parallel`, XX stands for each language."""

    langs: Names = ["en", "fr"]
    mono: Annotated[dict[str, Splits], IsPath()] = {}  # by language
    parallel: Annotated[dict[str, Splits], IsPath()] = {}  # by pair, such as en-fr
    back: Annotated[dict[str, PreTranslated], IsPath()] = {}  # by direction
    max_mono: PositiveInt | None = None  # sentences of each training set, from its start
    max_parallel: PositiveInt | None = None
    max_back: PositiveInt | None = None
    max_length: PositiveInt = 175  # pieces; longer training and validation sentences are left out
    check_alignment: bool = True
    group_by_length: bool = True
    encoding: Encoding = "utf-8"
    tokenizer: Literal["auto", "bpe", "words", "pieces"] = "auto"
    merges: PositiveInt = 60_000
    lowercase: bool = False
    min_count: PositiveInt = 1
    max_vocab: Annotated[int, Field(ge=15)] | None = None  # with the 14 special tokens

    @field_validator("langs")
    @classmethod
    def _usable_languages(cls, langs: list[str]) -> list[str]:
        if not 2 <= len(langs) <= MAX_LANGUAGES or len(set(langs)) < len(langs):
            raise ValueError(f"name 2 to {MAX_LANGUAGES} different languages (--langs), such as en,fr")
        if odd := [name for name in langs if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)]:
            raise ValueError(f"a language (--langs) is named with letters, digits and _, unlike '{odd[0]}'")
        return langs


class TranslatorShape(ModelConfig):
    layers: PositiveInt = 4
    decoder_layers: PositiveInt | None = None  # None is `layers`
    private_encoder_layers: NonNegativeInt = 0  # the first ones, which exist once for each language
    private_decoder_layers: NonNegativeInt = 0  # the last ones
    width: Annotated[int, Field(ge=4, multiple_of=2)] = 512
    heads: PositiveInt = 8
    decoder_heads: PositiveInt | None = None
    mlp_width: PositiveInt | None = None  # None is four times the width
    pre_norm: bool = False
    decoder_pre_norm: bool | None = None
    final_norm: bool = False
    share_embeddings: bool = True  # between languages, which then have one vocabulary
    share_output: bool = True
    tie_encoder_decoder: bool = False
    tie_output: bool = False
    language_vectors: bool = False  # added at every position of the decoder
    frequency_bias: bool = False  # the output's bias starts at the log of each word's frequency
    dropout: Fraction = 0.0
    attention_dropout: Fraction = 0.0
    activation_dropout: Fraction = 0.0
    label_smoothing: Fraction = 0.0


class Embeddings(Settings):
    method: Literal["aligned", "joint", "random"] | None = None  # None is `aligned`, unless there are files
    files: Annotated[list[PathText], BeforeValidator(_split_commas)] = []  # one, or one for each language
    output: bool = True  # whether the output layer starts from them too
    lr_multiple: PositiveFloat = 1.0  # of the tables, the output layer's too
    freeze_encoder: bool = False
    freeze_decoder: bool = False

    @property
    def are_random(self) -> bool:
        return self.method == "random"


class Task(Settings):
    directions: Names | None = None  # None is all that the data allows
    weight: LossWeight | None = None  # None is 1


class Denoising(Task):
    shuffle: NonNegativeFloat = 3.0
    dropout: Fraction = 0.1
    blank: Fraction = 0.2

    @field_validator("shuffle")
    @classmethod
    def _moves_words(cls, shuffle: float) -> float:
        if 0 < shuffle <= 1:
            raise ValueError("no word would move; --word_shuffle is 0 or above 1")
        return shuffle


class BackTranslation(Task):
    autoencoding_weight: LossWeight | None = None  # of the directions a-b-b
    temperature: PositiveFloat | None = None  # None is greedy
    update_encoder: bool = True
    update_decoder: bool = True
    word_by_word_steps: NonNegativeInt = 0  # at the start, in place of the model's own translations


class Objectives(Settings):
    parallel: Task = Field(default_factory=Task)
    back: Task = Field(default_factory=Task)
    denoise: Denoising = Field(default_factory=Denoising)
    pivot: BackTranslation = Field(default_factory=BackTranslation)


class Decoding(Settings):
    beam_size: PositiveInt = 1
    length_penalty: float = 1.0
    unknown: bool = True  # whether <unk> may be generated
    round_trips: bool = True  # whether the pivot directions are evaluated


class TranslationTraining(TrainConfig):
    epoch_size: PositiveInt | None = None  # sentences over all objectives; None is one pass over the data
    metric: str | None = None  # picks the best checkpoint; None is `bleu`, or `loss` without parallel data
    patience: NonNegativeInt | None = None  # evaluations below the best that are allowed


class TwoOptimizers(OptimConfig):
    encoder: str | None = None  # an optimizer string, in place of `name` and its options
    decoder: str | None = None
    decoder_lr_multiple: NonNegativeFloat = 1.0

    @field_validator("encoder", "decoder")
    @classmethod
    def _names_an_optimizer(cls, text: str | None) -> str | None:
        if text is not None and "lr" in parse_optimizer(text).given:
            raise ValueError("leave lr out here, and set optim.lr and optim.decoder_lr_multiple")
        return text


class UMTConfig(RecipeConfig):
    train: TranslationTraining = Field(default_factory=TranslationTraining)
    optim: TwoOptimizers = Field(default_factory=TwoOptimizers)
    data: TranslationData = Field(default_factory=TranslationData)
    model: TranslatorShape = Field(default_factory=TranslatorShape)
    embeddings: Embeddings = Field(default_factory=Embeddings)
    objectives: Objectives = Field(default_factory=Objectives)
    decode: Decoding = Field(default_factory=Decoding)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        consistency.check(self)
        return self

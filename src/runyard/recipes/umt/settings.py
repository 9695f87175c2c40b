"""The sections of the `umt` recipe's settings, each checked by itself. Loads without torch or numpy."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from runyard.recipes.umt.optimizer_strings import parse_optimizer
from runyard.recipes.umt.schedules import Weight, weight_points
from runyard.spec.settings import Encoding, IsPath, PathText, Settings
from runyard.train.config import (
    DataConfig,
    Fraction,
    ModelConfig,
    OptimConfig,
    Paths,
    PatienceRule,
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
    """Their order gives each its start token."""
    mono: Annotated[dict[str, Splits], IsPath()] = {}
    """By language, its own `train`, `valid` and `test` files, as in `data.mono.en.train`. The last two serve
    round trips."""
    parallel: Annotated[dict[str, Splits], IsPath()] = {}
    """By pair, its `train`, `valid` and `test` files with XX for the language, as in
    `data.parallel.en-fr.valid`."""
    back: Annotated[dict[str, PreTranslated], IsPath()] = {}
    """By direction, machine-made `source` files with their clean `target`, as in `data.back.en-fr.source`."""
    max_mono: PositiveInt | None = None
    """Keep this many sentences from the start of each monolingual training set."""
    max_parallel: PositiveInt | None = None
    """The same for parallel training sets."""
    max_back: PositiveInt | None = None
    """The same for `data.back`."""
    max_length: PositiveInt = 175
    """In pieces. Longer sentences are left out, except from the test set."""
    check_alignment: bool = True
    """Refuse parallel files whose sentence lengths are unrelated."""
    group_by_length: bool = True
    """Each epoch is sorted by length and cut into near-equal batches."""
    encoding: Encoding = "utf-8"
    """Of the text files."""
    tokenizer: Literal["auto", "bpe", "words", "pieces"] = "auto"
    """`bpe` is joint over the languages. `pieces` is for text that is split already, with spaces and `@@`.
    `auto` is `pieces` for `.pth` files and for text with `@@ ` on over 2% of its first lines, and otherwise
    `bpe`."""
    merges: PositiveInt = 60_000
    """Of `bpe`."""
    lowercase: bool = False
    """Translations get each word's usual capitals back."""
    min_count: PositiveInt = 1
    """Rarer tokens are left out of the vocabulary."""
    max_vocab: Annotated[int, Field(ge=15)] | None = None
    """Counts the 14 special tokens."""

    @field_validator("langs")
    @classmethod
    def _usable_languages(cls, langs: list[str]) -> list[str]:
        if not 2 <= len(langs) <= MAX_LANGUAGES or len(set(langs)) < len(langs):
            raise ValueError(f"name 2 to {MAX_LANGUAGES} different languages (--langs), such as en,fr")
        if odd := [name for name in langs if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)]:
            raise ValueError(
                f"the name of a language (--langs) may hold only letters, digits and _, not '{odd[0]}'"
            )
        return langs


class TranslatorShape(ModelConfig):
    layers: PositiveInt = 4
    """Of the encoder, and by default of the decoder."""
    decoder_layers: PositiveInt | None = None
    """Null is `model.layers`."""
    private_encoder_layers: NonNegativeInt = 0
    """This many of the encoder's first layers exist once for each language."""
    private_decoder_layers: NonNegativeInt = 0
    """This many of the decoder's last layers do."""
    width: Annotated[int, Field(ge=4, multiple_of=2)] = 512
    """Of both halves."""
    heads: PositiveInt = 8
    """Of the encoder, and by default of the decoder."""
    decoder_heads: PositiveInt | None = None
    """Null is `model.heads`."""
    mlp_width: PositiveInt | None = None
    """Null is four times the width."""
    pre_norm: bool = False
    """Normalize before each branch, not after it."""
    decoder_pre_norm: bool | None = None
    """Null is `model.pre_norm`."""
    final_norm: bool = False
    """A norm after the last layer."""
    share_embeddings: bool = True
    """One vocabulary and table for all languages. Otherwise only words of the target language can be
    written."""
    share_output: bool = True
    """One output layer for all languages."""
    tie_encoder_decoder: bool = False
    """The decoder's table is the encoder's."""
    tie_output: bool = False
    """The output layer's table is the decoder's."""
    language_vectors: bool = False
    """The target language's vector is added at every position of the decoder."""
    frequency_bias: bool = False
    """The output's bias starts at the log of each word's frequency."""
    dropout: Fraction = 0.0
    """On the embeddings and each branch's output."""
    attention_dropout: Fraction = 0.0
    """On the attention weights."""
    activation_dropout: Fraction = 0.0
    """Inside the feed-forward layers."""
    label_smoothing: Fraction = 0.0
    """Of the training loss. Perplexity is never smoothed."""


class Embeddings(Settings):
    method: Literal["aligned", "joint", "random"] | None = None
    """Null is `aligned`, unless there are files."""
    files: Annotated[list[PathText], BeforeValidator(_split_commas)] = []
    """`.vec` or MUSE `.pth` files in place of a method: one, or one for each language. A token takes its own
    vector, else that of its lower case."""
    output: bool = True
    """The output layer starts from them too."""
    lr_multiple: PositiveFloat = 1.0
    """The rate of the tables, the output layer's too, as a multiple of `optim.lr`."""
    freeze_encoder: bool = False
    """The encoder's table is not trained."""
    freeze_decoder: bool = False
    """The decoder's table is not trained."""

    @property
    def are_random(self) -> bool:
        return self.method == "random"


class Task(Settings):
    directions: Names | None = None
    """Null is all that the data allows."""
    weight: LossWeight | None = None
    """A number, or a schedule over steps such as `0:1,100000:0.1`. Null is 1, and 0 skips the update."""


class Denoising(Task):
    shuffle: NonNegativeFloat = 3.0
    """How far a word may move."""
    dropout: Fraction = 0.1
    """The share of words that are dropped."""
    blank: Fraction = 0.2
    """The share of words that are blanked."""

    @field_validator("shuffle")
    @classmethod
    def _moves_words(cls, shuffle: float) -> float:
        if 0 < shuffle <= 1:
            raise ValueError("no word would move; --word_shuffle must be 0 or above 1")
        return shuffle


class BackTranslation(Task):
    autoencoding_weight: LossWeight | None = None
    """The weight of the directions a-b-b."""
    temperature: PositiveFloat | None = None
    """Of the translations that are made to learn from. Null is greedy."""
    update_encoder: bool = True
    """Whether these updates reach the encoder. A table that both halves use counts as the encoder's."""
    update_decoder: bool = True
    """Whether they reach the decoder."""
    word_by_word_steps: NonNegativeInt = 0
    """For this many first steps, noised word-by-word translations from the embeddings replace the model's."""


class Objectives(Settings):
    parallel: Task = Field(default_factory=Task)
    back: Task = Field(default_factory=Task)
    denoise: Denoising = Field(default_factory=Denoising)
    pivot: BackTranslation = Field(default_factory=BackTranslation)


class Decoding(Settings):
    beam_size: PositiveInt = 1
    """For evaluation and `sample`."""
    length_penalty: float = 1.0
    """A beam scores Σ log p / length^penalty."""
    unknown: bool = True
    """Whether `<unk>` may be written."""
    round_trips: bool = True
    """Whether the pivot directions are evaluated, which takes most of the time."""


class TranslationTraining(TrainConfig):
    epoch_size: PositiveInt | None = None
    """Sentences over all directions in one of `train.epochs`. Null is one pass over the data."""
    metric: str | None = None
    """Picks the best checkpoint. Null is `bleu`, or `loss` without parallel validation data."""
    patience_rule: PatienceRule = "worse"
    """As in the original. BLEU can stay at 0 for many evaluations, which must not end the run."""


class TwoOptimizers(OptimConfig):
    encoder: str | None = None
    """In place of `optim.name`, an optimizer string without `lr`, such as
    `adam_inverse_sqrt,warmup_updates=4000`: that one, `adadelta`, `adagrad`, `adam`, `adamax`, `asgd`,
    `rmsprop`, `rprop` or `sgd`."""
    decoder: str | None = None
    """The same for the decoder."""
    decoder_lr_multiple: NonNegativeFloat = 1.0
    """The decoder's rate, as a multiple of `optim.lr`. `optim.clip` applies to each half separately."""

    @field_validator("encoder", "decoder")
    @classmethod
    def _names_an_optimizer(cls, text: str | None) -> str | None:
        if text is not None and "lr" in parse_optimizer(text).given:
            raise ValueError("leave lr out here, and set optim.lr and optim.decoder_lr_multiple")
        return text


class UMTSettings(RecipeConfig):
    train: TranslationTraining = Field(default_factory=TranslationTraining)
    optim: TwoOptimizers = Field(default_factory=TwoOptimizers)
    data: TranslationData = Field(default_factory=TranslationData)
    model: TranslatorShape = Field(default_factory=TranslatorShape)
    embeddings: Embeddings = Field(default_factory=Embeddings)
    objectives: Objectives = Field(default_factory=Objectives)
    decode: Decoding = Field(default_factory=Decoding)

"""The settings of the `optimus` recipe. Loads without torch or numpy."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from runyard.optim.schedules import Schedule
from runyard.spec.settings import PathOrName, Settings
from runyard.train.config import (
    DataConfig,
    Encoding,
    Fraction,
    ModelConfig,
    OptimConfig,
    RecipeConfig,
    TrainConfig,
)

Share = Annotated[float, Field(ge=0, le=1)]

SIZES = ("layers", "width", "heads")


class SentenceData(DataConfig):
    max_words: PositiveInt | None = 100  # longer lines are dropped
    labelled: bool = False  # each line is a label, a tab and the sentence
    shuffle: bool = True
    vocab_size: Annotated[int, Field(ge=257)] = 4096  # of the tokenizer that is trained on the data
    encoding: Encoding = "utf-8"
    max_held_back_sentences: PositiveInt | None = 2000


class OptimusModel(ModelConfig):
    encoder: PathOrName | None = None  # a BERT to start from
    decoder: PathOrName | None = None  # a GPT-2 to start from
    # None follows the starting weights. Without any, it is the size of the base models.
    layers: PositiveInt | None = None
    width: PositiveInt | None = None
    heads: PositiveInt | None = None
    dropout: Fraction = 0.1
    latent_size: PositiveInt = 32
    latent_as_memory: bool = True
    latent_as_embedding: bool = True
    beta: NonNegativeFloat = 1.0
    dim_target_kl: NonNegativeFloat = 0.5  # free bits, in nats for each latent dimension
    ratio_zero: Share = 0.25
    ratio_increase: Share = 0.25
    cycles: PositiveInt = 1
    length_weighted_loss: bool = False
    deterministic_connect: bool = False

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.width is not None and self.heads is not None and self.width % self.heads:
            raise ValueError(f"model.width={self.width} must be a multiple of model.heads={self.heads}")
        if not (self.latent_as_memory or self.latent_as_embedding):
            raise ValueError(
                "model.latent_as_memory and model.latent_as_embedding are both off, "
                "so the decoder would never see the latent; turn one on"
            )
        return self


class OptimusTrain(TrainConfig):
    # Not `auto`, which expects one pass over each sentence where an evaluation makes `eval.draws`.
    eval_every: PositiveInt | Literal["auto"] | None = None


class OptimusOptim(OptimConfig):
    lr: NonNegativeFloat = 5e-5
    schedule: Schedule = "linear"


class Evaluation(Settings):
    draws: PositiveInt = 100  # from each sentence's posterior


class OptimusConfig(RecipeConfig):
    train: OptimusTrain = Field(default_factory=OptimusTrain)
    optim: OptimusOptim = Field(default_factory=OptimusOptim)
    data: SentenceData = Field(default_factory=SentenceData)
    model: OptimusModel = Field(default_factory=OptimusModel)
    eval: Evaluation = Field(default_factory=Evaluation)

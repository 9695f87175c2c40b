"""The settings of the `optimus` recipe. Loads without torch or numpy."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from runyard.optim.schedules import Schedule
from runyard.spec.settings import Encoding, PathOrName, Settings
from runyard.train.config import (
    DataConfig,
    Fraction,
    ModelConfig,
    OptimConfig,
    RecipeConfig,
    TrainConfig,
)

Share = Annotated[float, Field(ge=0, le=1)]

SIZES = ("layers", "width", "heads")
BASE_SIZE = {"layers": 12, "width": 768, "heads": 12}


class SentenceData(DataConfig):
    max_words: PositiveInt | None = 100
    """Longer lines are dropped, as are those with more tokens than the model has positions (512)."""
    field: str = "text"
    """The column that holds the sentence, in CSV, TSV, JSON and Parquet."""
    labelled: bool = False
    """Each line is a label, a tab and the sentence. The label is not used."""
    shuffle: bool = True
    """Sentences and batches, anew for each epoch."""
    vocab_size: Annotated[int, Field(ge=257)] = 4096
    """Of the byte-level BPE that is trained on `data.train` for stacks that start from scratch."""
    encoding: Encoding = "utf-8"
    """Of the text files. A byte-order mark overrides it."""
    max_held_back_sentences: PositiveInt | None = 2000
    """The most that `data.valid_fraction` holds back."""


class OptimusModel(ModelConfig):
    encoder: PathOrName | None = None
    """A BERT to start from: a Hugging Face name, or a folder with safetensors. Null starts from scratch."""
    decoder: PathOrName | None = None
    """A GPT-2 to start from, in the same way."""
    layers: PositiveInt | None = None
    """Of both stacks. Null follows the starting weights, and without any is 12."""
    width: PositiveInt | None = None
    """Of both stacks. Null follows the starting weights, and without any is 768."""
    heads: PositiveInt | None = None
    """Of both stacks. Null follows the starting weights, or else is one for every 64 channels."""
    dropout: Fraction = 0.1
    """On the embeddings, the attention weights and each branch's output."""
    latent_size: PositiveInt = 32
    """Dimensions of a sentence's code."""
    latent_as_memory: bool = True
    """Each layer gets a projection of the latent as one more key and value. Text positions then start at
    1."""
    latent_as_embedding: bool = True
    """A projection of the latent is added to every token's embedding."""
    beta: NonNegativeFloat = 1.0
    """The final weight of the KL."""
    dim_target_kl: NonNegativeFloat = 0.5
    """Free bits: a dimension of a sentence counts only while its KL is above this many nats."""
    ratio_zero: Share = 0.25
    """The share of a cycle at β = 0."""
    ratio_increase: Share = 0.25
    """The share of a cycle on β's linear rise. A warning says if it ends short of `model.beta`."""
    cycles: PositiveInt = 1
    """Of β, over the run's steps or `optim.schedule_steps`. Set that if you may lengthen the run, or β is
    laid out anew."""
    length_weighted_loss: bool = False
    """Divides the reconstruction term by the sentence's tokens, so the KL weighs that many times more."""
    deterministic_connect: bool = False
    """As in the original: the variance is fixed at 1, with no free bits."""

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
    draws: PositiveInt = 100
    """From each sentence's posterior."""


class OptimusConfig(RecipeConfig):
    train: OptimusTrain = Field(default_factory=OptimusTrain)
    optim: OptimusOptim = Field(default_factory=OptimusOptim)
    data: SentenceData = Field(default_factory=SentenceData)
    model: OptimusModel = Field(default_factory=OptimusModel)
    eval: Evaluation = Field(default_factory=Evaluation)

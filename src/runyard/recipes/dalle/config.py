"""The settings of the `dalle` recipe. Loads without torch or numpy."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from runyard.recipes.common.picture_config import ImageData, TokenizerModel, check_patch
from runyard.spec.flag_table import listed
from runyard.spec.settings import NamesARun, PathOrName, PathText, Settings
from runyard.train.config import (
    ConfigWithPrerequisite,
    Fraction,
    ModelConfig,
    OptimConfig,
    OptimizerName,
    Prerequisite,
)

Pattern = Literal["full", "axial_row", "axial_col", "conv_like"]

TOKENIZER_NEED = "image-tokenizer"


class CaptionedData(ImageData):
    tokenizer: PathText | None = None
    """A YouTokenToMe model, CLIP's merges or a tokenizer.json. Without one, a BPE is trained."""
    vocab_size: Annotated[int, Field(ge=257)] = 8192
    """Of the BPE that is trained on the captions."""
    truncate_captions: bool = True
    """Cut a caption to `model.text_length` tokens, in place of refusing the run."""


class ImageTokenizer(TokenizerModel):
    source: Annotated[PathOrName | None, NamesARun()] = None
    """An `image_tokenizer` run, its export, or a VQGAN's .ckpt file. By default one is trained first."""
    steps: PositiveInt = 2000
    """How long the tokenizer is trained; on a small set, at most 200 epochs."""

    @model_validator(mode="after")
    def _is_either_given_or_trained(self) -> Self:
        if self.source and (unused := sorted(self.model_dump(exclude_defaults=True).keys() - {"source"})):
            raise ValueError(f"image_tokenizer.{unused[0]} has no effect with image_tokenizer.source")
        return self


class DalleModel(ModelConfig):
    layers: PositiveInt = 16
    """Transformer blocks."""
    width: PositiveInt = 512
    """Of the residual stream."""
    heads: PositiveInt = 16
    """Attention heads."""
    head_size: PositiveInt = 64
    """Of each head, whatever the width."""
    attention: Annotated[list[Pattern], BeforeValidator(listed), Field(min_length=1)] = ["full"]
    """The layers' patterns, repeated as often as is needed."""
    text_length: PositiveInt = 80
    """Tokens in a caption."""
    sandwich_norm: bool = False
    """Add a second layer norm, on each branch's output."""
    image_loss_weight: NonNegativeFloat = 7.0
    """Of the picture's loss, where the caption's has 1."""
    dropout: Fraction = 0.0
    """For both of the next two, unless they are set."""
    attention_dropout: Fraction | None = None
    """After attention's output projection."""
    mlp_dropout: Fraction | None = None
    """After GEGLU."""


class DalleOptim(OptimConfig):
    name: OptimizerName = "adam"
    epsilon: PositiveFloat = 1e-6
    clip: PositiveFloat | None = None
    plateau: bool = False
    """Halve the rate when `valid/loss` stops improving."""
    plateau_patience: NonNegativeInt = 10
    """Evaluations without a better loss that are put up with."""
    plateau_cooldown: NonNegativeInt = 10
    """Evaluations after a halving that do not count."""
    plateau_floor: NonNegativeFloat = 1e-6
    """The lowest rate that halving leads to."""


class Evaluation(Settings):
    prompts: NonNegativeInt = 500
    """Where the captions are about shapes: how many pictures `prompt_accuracy` is measured on."""
    temperature: NonNegativeFloat = 1.0
    """For the pictures that evaluations draw, and the default of `runyard sample`."""
    top_k: PositiveInt | None = None
    """Likewise: draw from only this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Likewise: draw from only the likeliest tokens whose probabilities add up to this."""


class DalleConfig(ConfigWithPrerequisite):
    optim: DalleOptim = Field(default_factory=DalleOptim)
    data: CaptionedData = Field(default_factory=CaptionedData)
    model: DalleModel = Field(default_factory=DalleModel)
    image_tokenizer: ImageTokenizer = Field(default_factory=ImageTokenizer)
    eval: Evaluation = Field(default_factory=Evaluation)

    can_pipeline: ClassVar[bool] = True
    covers: ClassVar[dict[str, tuple[str, ...]]] = {
        "train.precision": ("train.loss_scale", "train.weight_rounding"),  # as configs.yml sets them for fp16
        "model.dropout": ("model.attention_dropout", "model.mlp_dropout"),
        "data.tokenizer": ("data.vocab_size",),
        "image_tokenizer.source": tuple(f"image_tokenizer.{key}" for key in ImageTokenizer.model_fields),
    }

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not (self.image_tokenizer.source or self.train.init_from):
            check_patch(self.data.image_size, self.image_tokenizer.patch)
        if self.data.tokenizer and "vocab_size" in self.data.model_dump(exclude_defaults=True):
            raise ValueError("data.vocab_size has no effect with data.tokenizer")
        if self.optim.plateau and not (
            self.train.eval_every and (self.data.valid or self.data.valid_fraction)
        ):
            raise ValueError(
                "optim.plateau follows valid/loss, so it needs validation data and train.eval_every"
            )
        return self

    def prerequisite(self) -> Prerequisite | None:
        """The run that trains the image tokenizer, unless there is one already."""
        if self.image_tokenizer.source or self.train.init_from:
            return None
        data: dict[str, Any] = self.data.model_dump(include=set(ImageData.model_fields) - {"test"})
        config = {
            "data": {**data, "captioned": True, "shapes": None if self.data.train else self.data.shapes},
            "model": self.image_tokenizer.model_dump(include=set(TokenizerModel.model_fields)),
            "train": {"steps": self.image_tokenizer.steps, "device": self.train.device, "log_every": 100},
        }
        return Prerequisite(TOKENIZER_NEED, "image_tokenizer", config)

"""The settings of the `vilbert` recipe. Loads without torch or numpy."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from runyard.spec.settings import Encoding, PathOrName, PathText, Settings
from runyard.train.config import (
    DataConfig,
    Fraction,
    ModelConfig,
    OptimConfig,
    Paths,
    RecipeConfig,
)

_IMAGE_SIZES = {"detector": 800, "grid": 224, "patches": 64}
_VISION_MODELS = {"detector": "facebook/detr-resnet-50", "grid": "microsoft/resnet-50"}


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
    return pattern


class QuestionData(DataConfig):
    images: Paths | None = None
    """Folders or zips with the pictures. Without it, they are looked for beside the questions."""
    features: Paths | None = None
    """Regions that were computed elsewhere, as `.npz` or TSV files. No pictures are then read."""
    regions: Literal["detector", "grid", "patches"] = "detector"
    """How a picture becomes regions."""
    vision_model: PathOrName | None = None
    """The DETR of `detector` or the backbone of `grid`, in place of the ResNet-50 ones."""
    image_size: Annotated[int, Field(ge=32, le=4096)] | None = None
    """Pixels a side (for `detector`, the shorter). Without it: 800, 224 for `grid` and 64 for `patches`."""
    patch_size: Annotated[int, Field(ge=8)] = 16
    """Pixels along the side of a patch."""
    max_regions: PositiveInt = 100
    """The most regions that are kept of a detector's, or of `features`."""
    min_score: Fraction = 0.05
    """Detections that score lower are dropped."""
    answers: PathText | None = None
    """The answers to choose from: a file with one a line, or AllenNLP's vocabulary folder or archive."""
    answers_optional: bool = False
    """Whether the answers are taken from the training data when `answers` cannot be had."""
    min_answer_count: PositiveInt | None = None
    """How often an answer must occur in the training data. Without it: 9 for all of VQA v2, less for less."""
    all_answers: bool = True
    """Whether to train on every person's answer, or on the commonest alone."""
    skip_unanswerable: bool = True
    """Whether to leave out the training questions that have none of the model's answers."""
    max_questions: PositiveInt | None = None
    """The most questions that are read from each path."""
    shuffle: bool = True
    """Whether each epoch takes the questions in a new order."""
    shapes: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """Without `train`: draw this many pictures of shapes, and ask about them."""
    vocab_size: PositiveInt = 8192
    """The most word pieces of a text stream that starts from scratch."""
    encoding: Encoding = "utf-8"
    """Of the files of questions and answers, but for VQA v2's."""

    @property
    def side(self) -> int:
        return self.image_size or _IMAGE_SIZES[self.regions]

    @property
    def vision_model_name(self) -> str:
        return self.vision_model or _VISION_MODELS[self.regions]

    def without_effect(self) -> dict[str, str]:
        """The settings that are given but play no part, each with the setting that rules it out."""
        if self.features:
            keys = "images regions vision_model image_size patch_size min_score".split()
            unused = dict.fromkeys(keys, "data.features")
        else:
            owners = {"patch_size": "patches", "max_regions": "detector", "min_score": "detector"}
            unused = {
                key: f"data.regions={self.regions}" for key, owner in owners.items() if owner != self.regions
            }
        if self.answers and not self.answers_optional:
            unused["min_answer_count"] = "data.answers"
        given = self.model_dump(exclude_defaults=True)
        return {key: reason for key, reason in unused.items() if key in given}

    @model_validator(mode="after")
    def _patches_fit(self) -> Self:
        if self.regions == "patches" and self.side % self.patch_size:
            raise ValueError(
                f"data.image_size={self.side} must be a multiple of data.patch_size={self.patch_size}"
            )
        if self.regions == "patches" and self.vision_model:
            raise ValueError("data.regions=patches uses no data.vision_model; use grid or detector")
        return self


class VilbertModel(ModelConfig):
    text: PathOrName | None = "bert-base-uncased"
    """The BERT that the text stream starts from; null starts it from scratch."""
    layers: PositiveInt | None = None
    """Of each stream."""
    width: PositiveInt | None = None
    """Of both streams, the co-attention and the pooled outputs."""
    heads: PositiveInt | None = None
    """Of both streams and the co-attention."""
    dropout: Fraction = 0.1
    """Wherever no narrower setting gives a rate."""
    text_layers: PositiveInt | None = None
    """Without it: `layers`, or else BERT's. Fewer than BERT has are its lowest."""
    text_width: PositiveInt | None = None
    """Without it: `width`, or else BERT's."""
    text_heads: PositiveInt | None = None
    """Without it: `heads`, or else BERT's."""
    image_layers: PositiveInt | None = None
    """Without it: `layers`, or else 6."""
    image_width: PositiveInt | None = None
    """Without it: `width`, or else 1024."""
    image_heads: PositiveInt | None = None
    """Without it: `heads`, or else one for each 128 of the width."""
    image_mlp_width: PositiveInt | None = None
    """Inside the image stream's feed-forward layers. Without it: the stream's width."""
    image_dropout: Fraction | None = None
    """Of the image stream's states."""
    image_attention_dropout: Fraction | None = None
    """Of the image stream's attention weights."""
    coattention_width: PositiveInt | None = None
    """Without it: `width`, or else 1024."""
    coattention_heads: PositiveInt | None = None
    """Without it: `heads`, or else one for each 128 of the width."""
    text_coattention: list[NonNegativeInt] | None = None
    """The text layers before which the streams read each other. Without it: the last ones."""
    image_coattention: list[NonNegativeInt] | None = None
    """The image layers that pair with those."""
    frozen_text_layers: NonNegativeInt = 0
    """How many of the lowest text layers, with the embeddings under them, are not trained."""
    frozen_image_layers: NonNegativeInt = 0
    """The same for the image stream."""
    pooled_width: PositiveInt | None = None
    """Without it: `width`, or else 1024."""
    pooled_dropout: Fraction | None = None
    """Of the fused outputs."""
    fusion: Literal["mul", "sum"] = "mul"
    """How the streams' pooled outputs are joined."""


class RateGroup(Settings):
    patterns: list[Annotated[str, AfterValidator(_compiles)]]
    """Regular expressions, searched for in the names of parameters."""
    lr_multiple: NonNegativeFloat
    """Their rate, as a multiple of `optim.lr`."""


class VilbertOptim(OptimConfig):
    groups: list[RateGroup] = Field(default_factory=list)
    """Parameters that have a rate of their own, each as `{patterns: [REGEX], lr_multiple: 0.1}`."""


class Evaluation(Settings):
    metric: Literal["accuracy", "vqa_score", "fscore", "precision", "recall", "loss"] = "accuracy"
    """The validation result that picks the best checkpoint."""
    results: PathText | None = None
    """For `runyard eval`: write the answers to this file, as the VQA challenge takes them."""
    shuffle_images: bool = False
    """Ask each question about another question's picture, to see how much the pictures matter."""


def _of_model(names: str) -> tuple[str, ...]:
    return tuple(f"model.{name}" for name in names.split())


class VilbertConfig(RecipeConfig):
    optim: VilbertOptim = Field(default_factory=VilbertOptim)
    data: QuestionData = Field(default_factory=QuestionData)
    model: VilbertModel = Field(default_factory=VilbertModel)
    eval: Evaluation = Field(default_factory=Evaluation)

    translated_variables: ClassVar[tuple[str, ...]] = ("CONFIG", "OVERRIDES")
    covers: ClassVar[dict[str, tuple[str, ...]]] = {
        "model.layers": _of_model("text_layers image_layers text_coattention image_coattention"),
        "model.width": _of_model("text_width image_width image_mlp_width coattention_width pooled_width"),
        "model.heads": _of_model("text_heads image_heads coattention_heads"),
        "model.dropout": _of_model("image_dropout image_attention_dropout pooled_dropout"),
        "data.answers": ("data.answers_optional",),
    }

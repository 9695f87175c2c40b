"""The settings that mean the same in every recipe. Loads without torch or numpy."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from runyard.optim.schedules import Schedule
from runyard.spec.settings import PathOrName, PathText, Settings
from runyard.train.memory import Estimate


def _known_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ValueError(f"'{encoding}' is not an encoding such as utf-8, cp1252 or latin-1") from None
    return encoding


Encoding = Annotated[str, AfterValidator(_known_encoding)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Paths = PathText | list[PathText]
"""Files, folders or globs."""

SPLITS = ("train", "valid", "test")
DEFAULT_STEPS = 1000


class TrainConfig(Settings):
    steps: NonNegativeInt | None = None
    epochs: NonNegativeFloat | None = None
    batch_size: PositiveInt = 32
    micro_batch_size: PositiveInt | Literal["auto"] | None = None  # None takes the whole batch at once
    activation_checkpointing: bool = False
    seed: NonNegativeInt = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    loss_scale: PositiveFloat | Literal["dynamic"] = "dynamic"  # of fp16
    weight_rounding: Literal["stochastic", "nearest"] | None = None  # to 16 bits; None keeps float32 weights
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    """Compiles each block. `auto` does so on a GPU, from 5M parameters, if the recipe's shapes are fixed."""
    log_every: PositiveInt = 10
    eval_every: PositiveInt | Literal["auto", "epoch"] | None = "auto"  # the last step is always evaluated
    previews: bool = True  # whether each validation also stores the recipe's sample texts or pictures
    checkpoint_every: PositiveInt | None = None
    checkpoint_minutes: PositiveFloat | None = 15.0
    keep_checkpoints: PositiveInt = 2
    init_from: PathOrName | None = None
    restore: Literal["weights", "everything"] = "weights"  # of init_from
    count_from_restored: bool = False  # the length counts from the step that `everything` restored
    model_dir: PathText | None = None  # a bucket or folder that gets a copy of the run

    @model_validator(mode="before")
    @classmethod
    def _default_length(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("steps") is None and values.get("epochs") is None:
            return {**values, "steps": DEFAULT_STEPS}
        return values

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("train.steps and train.epochs both set the length; keep one")
        return self

    @model_validator(mode="after")
    def _has_something_to_restore(self) -> Self:
        if self.restore == "everything" and not self.init_from:
            raise ValueError("train.restore=everything needs train.init_from")
        return self

    @property
    def continues_model_dir(self) -> bool:
        """Whether the run goes on from the very folder that it writes to."""
        same = (self.model_dir or "").rstrip("/") == (self.init_from or "").rstrip("/")
        return same and self.restore == "everything"

    @model_validator(mode="after")
    def _suits_the_precision(self) -> Self:
        if self.loss_scale != "dynamic" and self.precision != "fp16":
            raise ValueError("train.loss_scale is for train.precision=fp16; otherwise leave it at dynamic")
        if self.weight_rounding and self.precision not in ("bf16", "fp16"):
            raise ValueError("train.weight_rounding keeps 16-bit weights; add train.precision=bf16 or fp16")
        return self


class OptimConfig(Settings):
    name: Literal["sgd", "adam", "adamw", "adafactor", "muon"] = "adamw"
    lr: NonNegativeFloat = 3e-4
    schedule: Schedule = "constant"
    warmup_steps: NonNegativeInt = 0
    first_update: Literal[0, 1] = 0
    schedule_steps: PositiveInt | None = None  # where the decay ends; None is the run's last step
    final_lr_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    weight_decay: NonNegativeFloat = 0.0
    clip: PositiveFloat | None = 1.0
    beta1: Fraction | None = None  # None is 0.9, but 0 for adafactor
    beta2: Fraction = 0.999
    epsilon: PositiveFloat = 1e-8
    epsilon_style: Literal["pytorch", "tensorflow"] = "pytorch"  # Adam adds it after, or before, correcting
    decay_type: Literal["pow", "adam"] = "pow"  # how adafactor forgets: by decay_exponent, or by beta2
    decay_exponent: NonNegativeFloat = 0.8
    decay_vectors: bool = False  # whether weight decay applies to biases and gains too
    momentum: Fraction | None = None  # None is 0 for sgd and 0.95 for muon
    first_moment: Literal["fp32", "bf16", "fp16"] = "fp32"  # how it is kept between updates

    @property
    def is_elementwise(self) -> bool:
        return self.name in ("sgd", "adam", "adamw")


class ParallelConfig(Settings):
    data: PositiveInt | None = None  # replicas; None follows the job's resources
    shard: bool = False  # whether the replicas divide the weights and the optimizer's state among them
    stages: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None  # layers in each

    def describe(self) -> str:
        replicas = self.data or 1
        parts = [f"{replicas} {'sharded ' * self.shard}replicas"] if replicas > 1 else []
        if self.stages and len(self.stages) > 1:
            parts.append(f"stages of {', '.join(map(str, self.stages))} layers")
        return " in ".join(parts) or "one process"


def stage_mismatch(stages: Sequence[int] | None, layers: object) -> str | None:
    """What to say if the stages do not add up to the model's depth, where that is known."""
    if not stages or not isinstance(layers, int) or sum(stages) == layers:
        return None
    even = ((layers + later) // len(stages) for later in reversed(range(len(stages))))
    return (
        f"parallel.stages adds up to {sum(stages)} layers, but the model has {layers}. "
        f"Use, for example, parallel.stages=[{','.join(map(str, even))}]."
    )


class DataConfig(Settings):
    train: Paths | None = None
    valid: Paths | None = None
    test: Paths | None = None
    valid_fraction: Fraction = 0.1  # the end of `train` that is held back when there is no `valid`

    def patterns(self, split: str) -> list[str]:
        given = getattr(self, split)
        return [] if given is None else [given] if isinstance(given, str) else given


class ModelConfig(Settings):
    """Empty, so that a recipe accepts only the model settings that it uses."""


class RecipeConfig(Settings):
    train: TrainConfig = Field(default_factory=TrainConfig)
    optim: OptimConfig = Field(default_factory=OptimConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)

    can_pipeline: ClassVar[bool] = False  # whether the model is `embed`, `model.layers` `blocks` and `head`

    @model_validator(mode="after")
    def _can_be_cut(self) -> Self:
        if self.parallel.stages and not self.can_pipeline:
            raise ValueError(
                "this recipe's model cannot be cut into parallel.stages. To spread it over processes, use "
                f"parallel.data={max(2, len(self.parallel.stages))} parallel.shard=true"
            )
        return self

    def estimate(self, precision: str | None = None) -> Estimate | None:
        """The model's size and peak memory, if the settings alone decide them."""
        return None

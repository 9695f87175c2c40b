"""The settings that mean the same in every recipe. Loads without torch or numpy."""

import abc
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from runyard.optim.schedules import Schedule
from runyard.spec.settings import FreeOnResume, NamesARun, PathOrName, PathText, Settings
from runyard.spec.values import Tree
from runyard.train.memory import Estimate

Fraction = Annotated[float, Field(ge=0, lt=1)]
OptimizerName = Literal["sgd", "adam", "adamw", "adafactor", "muon"]
PatienceRule = Literal["no_better", "worse"]
Paths = PathText | list[PathText]
"""Files, folders or globs."""

SPLITS = ("train", "valid", "test")
DEFAULT_STEPS = 1000


class TrainConfig(Settings):
    steps: NonNegativeInt | None = None
    """The length in steps; 0 only evaluates. It is 1000 unless this or `epochs` is given."""
    epochs: NonNegativeFloat | None = None
    """The length in passes over the data, rounded up to a whole step."""
    batch_size: PositiveInt = 32
    """Samples a step, over all processes."""
    micro_batch_size: Annotated[PositiveInt | Literal["auto"] | None, FreeOnResume()] = None
    """Samples a forward pass. `null` is a replica's whole share; `auto` is as many as fit in memory."""
    activation_checkpointing: Annotated[bool, FreeOnResume()] = False
    """Runs each block again in the backward pass, in place of keeping its activations."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of samples, dropout and stochastic rounding."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """What passes compute in. `auto` is bf16 where the hardware has it, else fp32."""
    loss_scale: PositiveFloat | Literal["dynamic"] = "dynamic"
    """The factor on an fp16 loss. `dynamic` halves it at each overflow and doubles it in time."""
    weight_rounding: Literal["stochastic", "nearest"] | None = None
    """Keeps the weights in 16 bits only, and rounds each update this way. `null` keeps float32 ones."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps", "xla"], FreeOnResume()] = "auto"
    """`auto` is cuda if there is one, else cpu."""
    compile: Annotated[bool | Literal["auto"], FreeOnResume()] = "auto"
    """Compiles each block. `auto` does so on a GPU, from 5M parameters, if the recipe's shapes are fixed."""
    deterministic: Annotated[bool, FreeOnResume()] = True
    """`false` allows GPU operations that have no repeatable version, and records the run as inexact."""
    data_workers: Annotated[Annotated[int, Field(ge=0, le=64)] | Literal["auto"], FreeOnResume()] = "auto"
    """Processes that build batches ahead, for each rank. `auto` starts them if training waits for batches."""
    log_every: PositiveInt = 10
    """Steps between metric rows."""
    eval_every: PositiveInt | Literal["auto", "epoch"] | None = "auto"
    """Steps between evaluations. `auto` adds about 5% to the time. The last step is always evaluated."""
    patience: NonNegativeInt | None = None
    """Stop early after this many evaluations without a new best result. `null` never does."""
    patience_rule: PatienceRule = "no_better"
    """`no_better` counts ties, and stops when the count reaches `patience`. `worse` leaves ties out, and
    stops when the count exceeds it."""
    previews: Annotated[bool, FreeOnResume()] = True
    """Whether each validation also stores the recipe's sample texts or pictures."""
    checkpoint_every: Annotated[PositiveInt | None, FreeOnResume()] = None
    """Steps between checkpoints."""
    checkpoint_minutes: Annotated[PositiveFloat | None, FreeOnResume()] = 15.0
    """Minutes between checkpoints."""
    keep_checkpoints: Annotated[PositiveInt, FreeOnResume()] = 2
    """How many of the newest to keep. The best is kept as well."""
    init_from: Annotated[PathOrName | None, NamesARun()] = None
    """Starting weights: a run (`7`, `7@best`, `7@500`), a folder, a URL or a Hugging Face name."""
    restore: Literal["weights", "everything"] = "weights"
    """What to take from `init_from`. `everything` takes the step and the optimizer's state too."""
    count_from_restored: bool = False
    """Whether the length counts from the restored step, not from step 0."""
    model_dir: Annotated[PathText | None, FreeOnResume()] = None
    """A bucket or folder that gets a copy of the run."""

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

    @model_validator(mode="after")
    def _patience_outlasts_the_first_evaluation(self) -> Self:
        if self.patience == 0 and self.patience_rule == "no_better":
            raise ValueError("train.patience=0 would stop at the first evaluation; use 1 or more, or null")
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
    name: OptimizerName = "adamw"
    """`muon` updates hidden matrices with Muon, and all else with AdamW."""
    lr: NonNegativeFloat = 3e-4
    """The peak rate. Adafactor's is relative to each tensor's size."""
    schedule: Schedule = "constant"
    """How the rate goes after warm-up. `trapezoid` is level, then falls over the last 40%."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly from 0."""
    first_update: Literal[0, 1] = 0
    """The schedule's step at the first update. With 1, that update's rate is above 0 in a warm-up."""
    schedule_steps: PositiveInt | None = None
    """Where the decay ends. `null` is the run's last step."""
    final_lr_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the peak rate at which the decay ends."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices and embeddings. Decoupled, except in `sgd` and `adam`."""
    clip: PositiveFloat | None = 1.0
    """The largest joint norm of the gradients."""
    beta1: Fraction | None = None
    """The first moment's decay. `null` is 0.9, but 0 for `adafactor`."""
    beta2: Fraction = 0.999
    """The second moment's decay."""
    epsilon: PositiveFloat = 1e-8
    """Adam's."""
    epsilon_style: Literal["pytorch", "tensorflow"] = "pytorch"
    """`tensorflow` adds epsilon before Adam's bias correction, and `pytorch` after it."""
    decay_type: Literal["pow", "adam"] = "pow"
    """Adafactor's second moment decays by 1 - step^-`decay_exponent`, or with `adam` by `beta2`."""
    decay_exponent: NonNegativeFloat = 0.8
    """See `decay_type`."""
    decay_vectors: bool = False
    """Whether weight decay applies to biases and gains too."""
    momentum: Fraction | None = None
    """Of `sgd` and `muon`. `null` is 0 and 0.95."""
    first_moment: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type in which the first moment, or the momentum, is kept between updates."""

    @property
    def is_elementwise(self) -> bool:
        return self.name in ("sgd", "adam", "adamw")


class ParallelConfig(Settings):
    data: PositiveInt | None = None
    """Replicas, which share each batch. `null` follows the job's GPUs or processes."""
    shard: bool = False
    """Whether the replicas divide the weights and the optimizer's state among them (FSDP2)."""
    stages: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """The layers in each pipeline stage, such as `[0,7,7,2]`. For gpt2 and dalle."""

    def default_micro_batch(self, batch_size: int) -> int:
        """A replica's share, but with stages so little that they idle for under a fifth of a step."""
        stages = len(self.stages or [0])
        return max(1, -(-batch_size // (self.data or 1)) // (4 * stages if stages > 1 else 1))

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
    """A file, a folder, a glob, a URL or a list of them."""
    valid: Paths | None = None
    """Evaluated as `train.eval_every` says."""
    test: Paths | None = None
    """Evaluated at the last step."""
    valid_fraction: Fraction = 0.1
    """Without `valid`, the share of `train` that is held back; 0 for no validation."""
    valid_from: Literal["auto", "spread", "end"] = "auto"
    """Where that share lies. `auto` spreads it, except in one running text or overlapping windows."""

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
    parallel: Annotated[ParallelConfig, FreeOnResume()] = Field(default_factory=ParallelConfig)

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


@dataclass(frozen=True)
class Prerequisite:
    """A run that another one needs first. An equal run is reused, or else one is started."""

    name: str  # of that run, and of the entry in this one's `needs`
    recipe: str
    config: Tree


class ConfigWithPrerequisite(RecipeConfig):
    # For built-in recipes only, since the launcher imports no class of a user's.

    @abc.abstractmethod
    def prerequisite(self) -> Prerequisite | None:
        """The run that these settings call for first, if any."""


def needed_run(name: str) -> str | None:
    """Within a job, the folder of the run that it needs under this name. None while it is being checked."""
    output = os.environ.get(f"RUNYARD_NEED_{name.upper().replace('-', '_')}")
    return os.path.dirname(output.split(os.pathsep)[0]) if output else None

"""The `Recipe`: what to train and on what. The trainer does the rest. Loads without torch."""

from __future__ import annotations

import functools
import json
import math
import random
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np

from runyard.base.errors import UserError
from runyard.data.files import fingerprint
from runyard.data.order import derive_seed, shuffled_ids
from runyard.data.samples import divide
from runyard.data.splits import files_of_split, split_settings
from runyard.spec.goals import goal_of_name
from runyard.store.checkpoints import MANIFEST
from runyard.train.batches import Batch, Draw, Objective
from runyard.train.config import SPLITS, RecipeConfig
from runyard.train.sampling import SampleOptions
from runyard.train.sampling import Sampling as Sampling
from runyard.train.weights.source import (
    ASSETS,
    BASES,
    LOOSE_TENSORS,
    LOOSE_VALUES,
    OPTIMIZER,
    PROGRESS,
    WEIGHTS,
    ForeignState,
    Source,
    index_of,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

    from runyard.optim.basic import Group, Optimizer
    from runyard.store.run import Run

C = TypeVar("C", bound=RecipeConfig)
Row = dict[str, Any]
Infer = Callable[[Sequence[Draw], Callable[[Draw, Any], list[Row]]], list[Row]]
"""Shares draws among the ranks, calls a function like `evaluate` on each, and gives all rows to all ranks."""


def seed_for_reading() -> None:
    """A shuffle of the data must be the same on every rank and attempt, and with any `train.seed`."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


class Recipe(Generic[C]):
    """A subclass writes `read`, `build_model` and `batch`. Everything else has a default."""

    Config: ClassVar[type[RecipeConfig]] = RecipeConfig
    Options: ClassVar[type[SampleOptions]] = Sampling  # of `runyard sample`
    metric: str = "loss"  # the validation result that picks the best checkpoint
    bf16_weights: ClassVar[bool] = False  # whether the model can run wholly in 16 bits; if not, autocast
    # Whether every training pass runs the same kernels on the same shapes, and never reads a tensor's value.
    # It is then compiled and replayed on a GPU.
    fixed_shapes: ClassVar[bool] = False
    # Whether `objectives`, `draw` and `batch` may run ahead in a forked copy of the recipe: they read nothing
    # that training changes, except through `model`, and leave nothing that the recipe reads later.
    pure_batches: ClassVar[bool] = False
    # Whether `build_model` itself loads a `train.init_from` that is not a checkpoint.
    loads_pretrained: ClassVar[bool] = False
    # Whether its loss, like a decaying rate, depends on `optim.schedule_steps` or else the run's length.
    follows_schedule: ClassVar[bool] = False

    def __init__(self, config: C, source: Source | None = None) -> None:
        """`source` holds the weights that will be loaded. No data may be read yet: `sample` has none."""
        self.config = config
        self.source = source
        self.samples: dict[str, Sequence[Any]] = {}  # by split, once prepared
        self.assets: dict[str, Any] = {}  # JSON that travels with the weights, such as a vocabulary
        if source is not None and source.is_checkpoint and (saved := source.file(ASSETS)) is not None:
            self.assets = json.loads(saved.read_bytes())

    @functools.cached_property
    def higher_is_better(self) -> bool:
        """Of `metric`. A recipe sets it, or else the metric's name decides."""
        return goal_of_name(self.metric) == "maximize"

    # Data

    def read(self, files: list[Path]) -> Sequence[Any]:
        """The samples in one split's files."""
        raise self._missing("read")

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        """Fill `samples` for these splits. Returns a fingerprint for each setting whose files were read."""
        fingerprints = {}
        for split in self.splits_to_read(splits):
            files = files_of_split(f"data.{split}", split_settings(self.config.data.patterns))
            fingerprints[f"data.{split}"] = fingerprint(files)
            seed_for_reading()  # again, since `eval` reads only some splits
            self.samples[split] = self.read(files)
            if not self.size(split):
                raise UserError(f"data.{split}: there are no samples in {files[0]}.")
        if "train" in self.samples and not self.config.data.valid:
            whole, data = self.samples["train"], self.config.data
            self.samples["train"], self.samples["valid"] = divide(whole, data.valid_fraction, data.valid_from)
        return fingerprints

    def splits_to_read(self, splits: Sequence[str]) -> list[str]:
        """The settings that hold these splits. Without `data.valid`, that split comes from `data.train`."""
        given = [split for split in splits if split != "train" and self.config.data.patterns(split)]
        only_evaluates = (
            self.source is not None and self.config.train.steps == 0 and not self.config.data.train
        )
        needs_train = ("train" in splits and not only_evaluates) or (
            "valid" in splits and "valid" not in given
        )
        return ["train", *given] if needs_train else given

    def size(self, split: str) -> int:
        return len(self.samples.get(split, ()))

    def steps_per_epoch(self) -> float:
        return self.size("train") / self.config.train.batch_size

    def step_limit(self) -> int | None:
        """The most steps that the data warrants: a longer run is cut to this."""
        return None

    def draw(self, objective: str, step: int) -> Draw:
        """The samples for one update. Must follow from the arguments and the config alone."""
        size, seed = self.config.train.batch_size, self.config.train.seed
        positions = range(step * size, (step + 1) * size)
        ids = shuffled_ids(positions, self.size("train"), derive_seed(seed, objective))
        return Draw(objective, ids, positions, seed, step)

    def micro_batches(self, draw: Draw, size: int) -> list[Draw]:
        """A replica's samples, cut into training passes of at most `size`."""
        return list(draw.parts(size))

    def drawn(self, draw: Draw) -> list[Any]:
        """The samples that a draw names."""
        samples = self.samples["train" if draw.training else draw.stream]
        return [samples[index] for index in draw.ids]

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        """The model's inputs for these samples. `model` is for recipes that generate their own."""
        raise self._missing("batch")

    # Model

    def use_hardware(self, device: str, precision: str) -> None:
        """What `train.device` and `train.precision` came to. The trainer says so before `build_model`."""

    def before_training(self, infer: Infer, steps: range) -> None:
        """Each rank calls it once an attempt, with the weights loaded. `steps` are those still to come."""

    def before_evaluating(self, infer: Infer) -> None:
        """`runyard eval` calls it in place of `before_training`."""

    def build_model(self) -> nn.Module:
        """A model that takes a batch's inputs and returns its summed loss, or a dict of named sums."""
        raise self._missing("build_model")

    def weights(self, source: Source) -> Iterator[tuple[str, Tensor]]:
        """The source's tensors, under this model's names."""
        from runyard.train.weights.files import read_tensors
        from runyard.train.weights.pretrained import borrowed_tensors

        yield from read_tensors(source.weight_files())
        yield from borrowed_tensors(source)

    def bases(self, model: nn.Module) -> Sequence[str]:
        """Hub names or folders that will last. Checkpoints leave out the frozen weights that these hold."""
        from runyard.train.weights.pretrained import hub_models_in

        reads_own_files = type(self).weights is not Recipe.weights or type(self).export is not Recipe.export
        return [] if reads_own_files else hub_models_in(model)

    def rebuilds_frozen(self) -> bool:
        """True saves no frozen weight, for a recipe whose `weights` finds them in its own base."""
        return False

    def source_to_load(self) -> Source | None:
        """The source, unless `build_model` loads it."""
        is_loaded = self.loads_pretrained and self.source is not None and not self.source.is_checkpoint
        return None if is_loaded else self.source

    def check_source(self, source: Source) -> None:
        """Refuse, before any run is made, weights that do not fit."""
        from runyard.train.weights.masters import SkipInitialization, load_weights

        with SkipInitialization():
            model = self.build_model()
        if self.source_to_load():
            load_weights(model, self.weights(source), source.name, into={})

    def foreign_state(self, source: Source) -> ForeignState:
        """For `train.restore=everything`, from a checkpoint that another program wrote."""
        raise source.only_weights()

    def save_assets(self, folder: Path) -> None:
        """Add to a checkpoint whatever is needed to use its weights without the data."""
        (folder / ASSETS).write_text(json.dumps(self.assets, indent=1), encoding="utf-8")

    # Optimization

    def objectives(self, step: int) -> Sequence[Objective]:
        """The updates that make up a step, in order."""
        return (Objective(),)

    def lr_multiple(self, parameter: str) -> float:
        """The rate of the parameter with this name, as a multiple of `optim.lr`."""
        return 1.0

    def clip_group(self, parameter: str) -> str:
        """Parameters with the same answer have their gradients clipped together."""
        return ""

    def optimizer(self, groups: list[Group], precision: str) -> Optimizer | None:
        """Another optimizer than `optim.name`'s. Each group's `part` is its clip group."""
        return None

    def is_elementwise(self, parameter: str) -> bool:
        """Whether the optimizer updates each of its values on its own, so that a shard is enough."""
        return type(self).optimizer is Recipe.optimizer and self.config.optim.is_elementwise

    def rate_factor(self, evaluations: Sequence[Row]) -> float:
        """A further factor on every rate, from the validation results so far: a plateau schedule."""
        return 1.0

    def should_stop(self, evaluations: Sequence[Row]) -> bool:
        """Whether the validation results so far end the run early."""
        return False

    # Results

    def evaluate(self, draw: Draw, model: nn.Module) -> list[Row]:
        """Plain values about these samples, for `summarize`."""
        batch = self.batch(draw, model)
        return [{name: (float(total), batch.count_of(name)) for name, total in batch.run(model).items()}]

    def summarize(self, rows: list[Row]) -> dict[str, float]:
        """A split's metrics from all of its rows, so that they need not add up batch by batch."""
        means = {}
        for name in dict.fromkeys(name for row in rows for name in row):
            totals, counts = zip(*(row[name] for row in rows if name in row), strict=True)
            if any(counts):
                means[name] = math.fsum(totals) / math.fsum(counts)
            elif name == self.metric:
                raise UserError(f"'{name}' has no mean: every batch of the evaluation has a count of 0.")
        return means

    def logged(self, step: int) -> dict[str, float]:
        """More values for the row that is logged after `step` steps. They replace the trainer's own."""
        return {}

    def warnings(self, split: str, results: Row, step: int) -> Sequence[str]:
        """What to tell the user about `summarize`'s results after `step` steps."""
        return ()

    def previews(self, model: nn.Module) -> Mapping[str, str | bytes]:
        """Texts, or the bytes of PNG files, to store by name at each validation. Keep them few and cheap."""
        return {}

    def write_output(self, run: Run) -> None:
        """Keep `run.output_dir` up to date. One process calls it, after each checkpoint and at the end."""

    def sample(self, model: nn.Module, options: Any) -> Sequence[Any]:
        """Texts, or other JSON values. `options` is an instance of `Options`."""
        raise self._missing("sample")

    def export(self, source: Source, folder: Path) -> None:
        """Write the checkpoint's weights, and what loading them needs, into an empty folder."""
        left_out = {
            MANIFEST,
            PROGRESS,
            BASES,
            LOOSE_VALUES,
            LOOSE_TENSORS,
            index_of(OPTIMIZER),
            index_of(WEIGHTS),
        }
        left_out |= {file.name for file in source.tensor_files(OPTIMIZER)}
        if source.file(WEIGHTS) is None or source.file(BASES):  # they are in several places
            from runyard.train.weights.files import write_tensors

            write_tensors(folder / WEIGHTS, dict(Recipe.weights(self, source)))
            left_out |= {file.name for file in source.weight_files()}
        for file in Path(source.location).iterdir():
            if file.name not in left_out:
                (shutil.copytree if file.is_dir() else shutil.copyfile)(file, folder / file.name)

    def _missing(self, method: str) -> UserError:
        return UserError(f"the recipe {type(self).__name__} has no '{method}' method.")

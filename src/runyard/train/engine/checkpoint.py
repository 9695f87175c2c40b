"""What the trainer puts in a checkpoint folder, and takes out of one.

Tensors are always stored whole and by name, so any layout can read them. Of a divided model, each rank writes
some to files of its own, one tensor at a time, and an index lists them as Hugging Face's does.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.pulse import pulse
from runyard.train.device.spmd import to_host
from runyard.train.engine.trainer import Trainer
from runyard.train.parallel.placement import Placement
from runyard.train.progress import Progress
from runyard.train.weights.files import TensorFile, read_tensors, stored_order, tensor_file
from runyard.train.weights.pretrained import Base
from runyard.train.weights.source import BASES, OPTIMIZER, PROGRESS, WEIGHTS, index_of

Files = dict[str, TensorFile]
"""By name. One of size 0 is not to be written: taking its pieces only gives other ranks this one's rows."""


def begin(folder: Path, trainer: Trainer, progress: Progress) -> tuple[Files, list[str]]:
    """Write the small files. Returns this rank's tensor files, and for the leader the names of the others'.

    With a divided model every rank calls it, and then takes all pieces in order, which gathers the shards.
    """
    bases = _unchanged(trainer)
    contents = _contents(trainer, bases)
    if trainer.layout.is_divided:
        files, others = _parts(folder, trainer, contents)
    else:
        files, others = {name: _whole(tensors) for name, tensors in contents.items()}, []
    if trainer.layout.is_leader:
        if bases:
            (folder / BASES).write_bytes(msgspec.json.encode(bases))
        # The standard library's JSON keeps a side metric that is infinite; msgspec's would make it null.
        (folder / PROGRESS).write_text(json.dumps(msgspec.to_builtins(progress), indent=1))
        trainer.loose_state.save(folder)
        trainer.recipe.save_assets(folder)
    return files, others


def assist(trainer: Trainer) -> None:
    """For a pod's other hosts, whose devices have to join each gather that the leader makes."""
    for tensors in _contents(trainer, _unchanged(trainer)).values():
        for _ in _whole(tensors).pieces:
            pulse("save")


def _whole(tensors: Mapping[str, Tensor]) -> TensorFile:
    return tensor_file(tensors, (to_host(tensors[name]) for name in stored_order(tensors)))


def restore(trainer: Trainer, progress: Progress) -> None:
    """The optimizer's state and the loss scale, from the source that gave the trainer its weights."""
    source, config = trainer.recipe.source, trainer.recipe.config
    if trainer.loss_scale and progress.loss_scale:
        trainer.loss_scale = progress.loss_scale
        trainer.loss_scale.configure(config.train.loss_scale)
    progress.loss_scale = trainer.loss_scale
    if source is None or not source.continued:
        return
    if (name := config.optim.name) != progress.optimizer:
        notice(f"The checkpoint was trained with {progress.optimizer}, so {name} starts with a fresh state.")
        progress.optimizer = name
    elif source.has_training_state:
        trainer.updater.restore(read_tensors(source.tensor_files(OPTIMIZER)))
    else:
        trainer.updater.restore(trainer.recipe.foreign_state(source).moments)


def _unchanged(trainer: Trainer) -> list[Base]:
    """The bases, each with those weights that its files still give on every rank."""
    layout, bases = trainer.layout, []
    for base in trainer.bases:
        try:
            differing = [name for name, is_same in _compared(base, trainer) if not is_same]
        except UserError as error:
            notice(f"warning: {error} The checkpoint therefore holds the frozen weights too.")
            differing = list(base.weights)
        changed = set().union(*(layout.world.gather(differing) if layout.is_divided else [differing]))
        if weights := {name: weight for name, weight in base.weights.items() if name not in changed}:
            bases.append(msgspec.structs.replace(base, weights=weights))
    return bases


def _compared(base: Base, trainer: Trainer) -> Iterator[tuple[str, bool]]:
    own, tensors = trainer.weights.stored(), base.tensors()
    for name in sorted(own.keys() & base.weights.keys()):  # a pod's hosts must agree on the order
        pulse("save")
        theirs = base.weights[name].read(tensors)
        if trainer.placement.is_split(name):
            theirs = trainer.layout.replicas.own_rows(theirs)
        yield name, torch.equal(own[name], theirs.to(own[name]))


def _contents(trainer: Trainer, bases: list[Base]) -> dict[str, dict[str, Tensor]]:
    borrowed = trainer.rebuilt.union(*(base.weights for base in bases))
    weights = {name: tensor for name, tensor in trainer.weights.stored().items() if name not in borrowed}
    return {WEIGHTS: weights, OPTIMIZER: trainer.updater.stored()}


def _parts(
    folder: Path, trainer: Trainer, contents: Mapping[str, Mapping[str, Tensor]]
) -> tuple[Files, list[str]]:
    world = trainer.layout.world
    files: Files = {}
    others: list[str] = []
    for name, tensors in contents.items():
        part = f"{Path(name).stem}-{world.index + 1:05}-of-{world.size:05}.safetensors"
        owners = {key: key if name == WEIGHTS else key.rpartition("/")[0] for key in tensors}
        split = {
            key
            for key, owner in owners.items()
            if (
                trainer.placement.is_split(owner)
                if name == WEIGHTS
                else trainer.updater.has_split_state(owner)
            )
            and tensors[key].shape == trainer.weights.value(owner).shape
        }
        files[part], kept = _part(tensors, owners, split, trainer.placement)
        everyones = world.gather((part, kept))
        if trainer.layout.is_leader:
            others += [file for file, keys in everyones if keys and file != part]
            index = {"metadata": {}, "weight_map": {key: file for file, keys in everyones for key in keys}}
            (folder / index_of(name)).write_text(json.dumps(index, indent=1, sort_keys=True))
    return files, others


def _part(
    tensors: Mapping[str, Tensor], owners: Mapping[str, str], split: set[str], placement: Placement
) -> tuple[TensorFile, list[str]]:
    """The file of those that this rank keeps, and their keys. `owners` names each one's weight."""
    keys = [key for key in stored_order(tensors) if placement.is_first_holder(owners[key])]
    skeletons = {
        key: torch.empty(
            placement.shapes[owners[key]] if key in split else tensors[key].shape,
            dtype=tensors[key].dtype,
            device="meta",
        )
        for key in keys
        if placement.is_kept_here(owners[key])
    }

    def whole_tensors() -> Iterator[Tensor]:
        for key in keys:
            pulse("save")
            tensor: Tensor | None = tensors[key]
            if key in split:
                rows, keeper = placement.shapes[owners[key]][0], placement.owners[owners[key]]
                tensor = placement.layout.replicas.gather_rows(tensors[key], rows, keeper)
            if tensor is not None and key in skeletons:
                yield tensor

    file = tensor_file(skeletons, whole_tensors()) if skeletons else TensorFile(0, whole_tensors())
    return file, list(skeletons)

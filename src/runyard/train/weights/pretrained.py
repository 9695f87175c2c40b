"""Leaves out of a checkpoint the frozen weights that a pretrained model's files hold, and reads them back.

A weight is left out only if it equals what those files give when the checkpoint is written. So one that was
drawn at random, edited, or changed without gradients is saved like any other.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
import torch
from torch import Tensor, nn

from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.base.pulse import pulse
from runyard.base.storage import shown
from runyard.data.digests import digest_of_files
from runyard.data.hub_cache import Snapshot
from runyard.train.weights.files import read_tensors
from runyard.train.weights.source import BASES, WEIGHTS, Source, index_of

_OPENING = 8  # values by which a tensor is looked up


class Borrowed(msgspec.Struct):
    keys: list[str]  # of the tensors that, end to end, make it; `transformers` joins those of experts
    shape: list[int]
    dtype: str

    def read(self, tensors: Mapping[str, Tensor]) -> Tensor:
        parts = [tensors[key].flatten().to(getattr(torch, self.dtype)) for key in self.keys]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(self.shape)


class Base(msgspec.Struct):
    model: str  # NAME@COMMIT, a folder or a URL
    digest: str
    weights: dict[str, Borrowed]

    def tensors(self) -> dict[str, Tensor]:
        """They are mapped, not read."""
        if os.path.isabs(self.model) and not os.path.isdir(self.model):
            raise UserError(f"{self.model} does not exist any more.")
        files = _source(self.model).weight_files()
        if _digest(files) != self.digest:
            raise UserError(f"{self.model} holds other weights now.")
        return dict(read_tensors(files))


def hub_models_in(model: nn.Module) -> list[str]:
    """The downloads of the parts that `from_pretrained` took from the Hub."""
    names = (getattr(vars(module).get("config"), "name_or_path", None) for module in model.modules())
    found = []
    for name in dict.fromkeys(name for name in names if name and isinstance(name, str)):
        if Snapshot.around(name):
            found.append(name)
        elif not os.path.exists(name):
            from huggingface_hub import try_to_load_from_cache

            files = (try_to_load_from_cache(name, file) for file in (WEIGHTS, index_of(WEIGHTS)))
            found += [os.path.dirname(file) for file in files if isinstance(file, str)]
    return found


def find_bases(model: nn.Module, places: Iterable[str]) -> list[Base]:
    """Which of the model's frozen weights each of these models holds."""
    frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    bases = []
    for place in dict.fromkeys(places) if frozen else ():
        with contextlib.suppress(UserError):  # without safetensors files, it can stand for nothing
            source = _source(place)
            if source.has_training_state or shown(place) != place:  # runs get removed, and secrets not stored
                continue
            files = source.weight_files()
            if weights := _found_in(dict(read_tensors(files)), frozen):
                bases.append(Base(_lasting_name(place, files[0].parent), _digest(files), weights))
                frozen = {name: weight for name, weight in frozen.items() if name not in weights}
    return bases


def borrowed_tensors(source: Source) -> Iterator[tuple[str, Tensor]]:
    """The weights that a checkpoint left out."""
    if not source.is_checkpoint or (file := source.file(BASES)) is None:
        return
    for base in msgspec.json.decode(file.read_bytes(), type=list[Base]):
        try:
            tensors = base.tensors()
        except UserError as error:
            raise UserError(
                f"{source.name} was trained on the frozen weights of {base.model} ({base.digest[:19]}), and "
                f"needs exactly those: {error} Put that model back."
            ) from None
        yield from ((name, weight.read(tensors)) for name, weight in base.weights.items())


def _source(place: str) -> Source:
    return Source.named(place) if is_url(place) else Source.at(place)


def _digest(files: list[Path]) -> str:
    return f"sha256:{digest_of_files({file.name: file for file in files})}"


def _lasting_name(place: str, folder: Path) -> str:
    if (snapshot := Snapshot.around(folder)) and snapshot.folder == folder:
        return f"{snapshot.repository}@{snapshot.commit}"
    return place if is_url(place) else os.path.realpath(place)


@torch.no_grad()
def _found_in(tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Borrowed]:
    openings = defaultdict(list)
    for dtype in {weight.dtype for weight in weights.values()}:
        for key in sorted(tensors, key=lambda key: -tensors[key].numel()):
            openings[_opening(tensors[key].flatten()[:_OPENING].to(dtype))].append(key)
    found = {}
    for name, weight in weights.items():
        pulse("start")
        rest, keys = weight.flatten().cpu(), []
        while len(rest):
            candidates = ((key, tensors[key].flatten()) for key in openings.get(_opening(rest), ()))
            matches = (key for key, part in candidates if torch.equal(rest[: len(part)], part.to(rest.dtype)))
            if (match := next(matches, None)) is None:
                break
            keys.append(match)
            rest = rest[tensors[match].numel() :]
        if keys and not len(rest):
            found[name] = Borrowed(keys, list(weight.shape), str(weight.dtype).removeprefix("torch."))
    return found


def _opening(values: Tensor) -> tuple[object, ...]:
    return values.dtype, *values[:_OPENING].tolist()

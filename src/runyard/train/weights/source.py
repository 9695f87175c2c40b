"""Where starting weights come from: a run, a model's folder here or at a URL, or a Hugging Face name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.base.storage import is_web, shown
from runyard.data.cache import cache_folder
from runyard.data.hub import model_file
from runyard.data.remote import fetched_folder
from runyard.spec.values import as_text
from runyard.store import remote
from runyard.store.checkpoints import MANIFEST, Checkpoint, choose
from runyard.store.run import Run
from runyard.train.weights.download import fetch_model, shard_names

if TYPE_CHECKING:
    from torch import Tensor

ASSETS = "assets.json"
WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
PROGRESS = "progress.json"
LOOSE_VALUES, LOOSE_TENSORS = "attributes.json", "attributes.safetensors"  # see loose_state.py
BASES = "bases.json"  # the pretrained models that hold the weights which WEIGHTS leaves out


def index_of(name: str) -> str:
    """The file that lists the parts of a tensor file that is stored in several."""
    return f"{name}.index.json"


class ForeignState(NamedTuple):
    """How far another program had trained."""

    step: int
    moments: Iterator[tuple[str, Tensor]]  # keyed as in OPTIMIZER


@dataclass(frozen=True)
class Source:
    location: str  # a folder or a Hugging Face name
    name: str  # for messages
    is_checkpoint: bool  # written by runyard
    continued: bool = False  # the optimizer's state is used too, so no shape may change

    @classmethod
    def of(cls, checkpoint: Checkpoint, *, continued: bool = False) -> Self:
        return cls(str(checkpoint.path), f"the checkpoint at step {checkpoint.step}", True, continued)

    @classmethod
    def named(cls, init_from: str, *, continued: bool = False) -> Self:
        """From `train.init_from`. A run's folder may end in `@last`, `@best` or `@STEP`."""
        name = f"train.init_from ({shown(init_from)})"
        return cls.at(folder_of(init_from, name), name, continued=continued)

    @classmethod
    def at(cls, location: str, name: str = "", *, continued: bool = False) -> Self:
        is_checkpoint = any(Path(location, mark).is_file() for mark in (MANIFEST, ASSETS))
        return cls(location, name or location, is_checkpoint, continued)

    @property
    def is_tensorflow(self) -> bool:
        folder = Path(self.location)
        has_index = (folder / "checkpoint").is_file() or any(folder.glob("*.ckpt*.index"))
        return has_index and not (folder / WEIGHTS).exists()

    @property
    def has_training_state(self) -> bool:
        """Of runyard's own. An export has none."""
        return self.is_checkpoint and self.file(PROGRESS) is not None

    def check_settings(self, settings: Iterable[tuple[str, Any, Any]], remedy: str | None = None) -> None:
        """Refuse settings that these weights do not fit. Each is its key, the user's value and theirs."""
        clashes = {key: (wanted, found) for key, wanted, found in settings if wanted != found}
        if not clashes:
            return
        ours = " ".join(f"{key}={as_text(wanted)}" for key, (wanted, _) in clashes.items())
        theirs = " ".join(f"{key}={as_text(found)}" for key, (_, found) in clashes.items())
        remedy = remedy or "Use its values, or start afresh: leave out train.init_from, or fork without --at."
        raise UserError(f"the settings have {ours}, but {self.name} has {theirs}. {remedy}")

    def only_weights(self) -> UserError:
        return UserError(
            f"{self.name} holds only weights, so its optimizer and step cannot be restored. To fine-tune "
            "them, use train.restore=weights (the flag --restore_trainable_variables true)."
        )

    def file(self, name: str) -> Path | None:
        return model_file(self.location, name)

    def weight_files(self) -> list[Path]:
        return self.tensor_files(WEIGHTS)

    def tensor_files(self, file: str) -> list[Path]:
        """The file of this name, or its parts."""
        if (whole := self.file(file)) is not None:
            return [whole]
        if (index := self.file(index_of(file))) is None:
            raise UserError(
                f"{self.name} has no {file}. Pickled weights such as pytorch_model.bin are not read, "
                "because loading them can run code."
            )
        shards = {name: self.file(name) for name in shard_names(index)}
        if missing := [name for name, shard in shards.items() if shard is None]:
            raise UserError(f"{self.name} lacks {missing[0]}, which {index.name} lists.")
        return [shard for shard in shards.values() if shard is not None]


def folder_of(init_from: str, name: str) -> str:
    """The local folder that holds the weights. A Hugging Face name stays as it is."""
    if is_url(init_from):
        return str(fetched_folder(init_from, lambda: _download(init_from)))
    if os.path.isdir(init_from) and remote.holds_run(init_from):
        return str(_download(init_from))
    folder, at = init_from, "last"
    if "@" in init_from and not os.path.exists(init_from):
        folder, _, at = init_from.rpartition("@")
    if os.path.isfile(os.path.join(folder, "run.json")):
        return str(choose(Run(os.path.realpath(folder)), at).path)
    if os.path.isfile(os.path.join(init_from, MANIFEST)) and (
        damage := Checkpoint(Path(init_from), 0).damage()
    ):
        raise UserError(f"{name} is damaged: {damage}")
    if os.path.isfile(init_from):
        raise UserError(f"{name} is a file. Give the folder that holds it.")
    if os.path.isdir(init_from) and not os.listdir(init_from):
        raise UserError(f"{name} is an empty folder: it holds no checkpoint.")
    return init_from


def _download(place: str) -> Path:
    if not is_web(place) and remote.holds_run(place):
        return remote.download_checkpoint(place, cache_folder("downloads")).path
    return fetch_model(place, WEIGHTS)

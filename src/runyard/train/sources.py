"""Where starting weights come from: a run, a checkpoint folder, a Hugging Face folder or name."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from runyard.base.errors import UserError
from runyard.data.hub import model_file
from runyard.store.checkpoints import MANIFEST, Checkpoint, choose
from runyard.store.run import Run

WEIGHTS = "model.safetensors"
TRAINING_STATE = OPTIMIZER, PROGRESS = ("optimizer.safetensors", "progress.json")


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
    def named(cls, init_from: str) -> Self:
        """From `train.init_from`. A run's folder may end in `@last`, `@best` or `@STEP`."""
        name = f"train.init_from ({init_from})"
        folder, at = init_from, "last"
        if "@" in init_from and not os.path.exists(init_from):
            folder, _, at = init_from.rpartition("@")
        if os.path.isfile(os.path.join(folder, "run.json")):
            return cls(str(choose(Run(os.path.realpath(folder)), at).path), name, True)
        if os.path.isfile(os.path.join(init_from, MANIFEST)):
            if damage := Checkpoint(Path(init_from), 0).damage():
                raise UserError(f"{name} is damaged: {damage}")
            return cls(init_from, name, True)
        if os.path.isfile(init_from):
            raise UserError(f"{name} is a file. Give the folder that holds it.")
        return cls(init_from, name, False)

    def file(self, name: str) -> Path | None:
        return model_file(self.location, name)

    def weight_files(self) -> list[Path]:
        if (whole := self.file(WEIGHTS)) is not None:
            return [whole]
        if (index := self.file(f"{WEIGHTS}.index.json")) is None:
            raise UserError(
                f"{self.name} has no {WEIGHTS}. Pickled weights such as pytorch_model.bin are not read, "
                "because loading them can run code."
            )
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{index} is not an index of weight files.") from None
        shards = {name: self.file(name) for name in names}
        if missing := [name for name, shard in shards.items() if shard is None]:
            raise UserError(f"{self.name} lacks {missing[0]}, which {index.name} lists.")
        return [shard for shard in shards.values() if shard is not None]

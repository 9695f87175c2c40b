"""The weights that a run starts from: their checksums, and its own links to other runs' checkpoints."""

import shutil
from pathlib import Path
from typing import Self

import msgspec

from runyard.base.files import link_or_copy, remove_tree
from runyard.store.run import Run

_KEPT = "start"  # in a run's folder, with a checkpoint for each setting


class Pins(msgspec.Struct, kw_only=True):
    weights: dict[str, str] = {}  # a checksum, by setting
    revisions: dict[str, str] = {}  # a commit, by Hugging Face name
    checkpoints: dict[str, str] = {}  # where those of `weights` are that runyard wrote
    run: int | None = None  # whose record these are from

    @classmethod
    def of(cls, run: Run) -> Self:
        record = run.record()
        folders = {key: run.path / _KEPT / key for key in record.weights}
        kept = {key: str(folder) for key, folder in folders.items() if folder.is_dir()}
        return cls(weights=record.weights, revisions=record.revisions, checkpoints=kept, run=run.id)

    def keep_in(self, run_path: Path) -> None:
        """Link the checkpoints, so that further training, `gc` or `rm` of their run cannot take them away."""
        for key, folder in self.checkpoints.items():
            target = run_path / _KEPT / key
            if Path(folder) != target:
                remove_tree(target)  # a Bayesian trial may have chosen others than were planned
                shutil.copytree(folder, target, copy_function=link_or_copy)

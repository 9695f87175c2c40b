"""The GPT training steps that both sides of a comparison take."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

GPT2_117M = {"vocab_size": 50257, "layers": 12, "width": 768, "heads": 12, "context": 1024, "bias": True}


@dataclass(frozen=True, kw_only=True)
class Case:
    model: dict[str, int]  # under the names of runyard's settings
    device: str
    precision: str
    batch: int
    micro_batch: int
    peer_micro_batch: int
    steps: int  # in each interval that is timed
    intervals: int

    def write_tokens(self, folder: str) -> str:
        """Random ones, with frequencies that fall by rank as those of words do."""
        path, weights = Path(folder, "train.tok16"), 1 / np.arange(1, self.model["vocab_size"] + 1)
        ids = np.random.default_rng(0).choice(len(weights), 2_000_000, p=weights / weights.sum())
        ids.astype(np.uint16).tofile(path)
        return str(path)

    def job(self, tokens: str) -> list[str]:
        """The arguments of `runyard run`, but for the length."""
        settings = {
            **{f"model.{name}": json.dumps(value) for name, value in self.model.items()},
            "data.train": tokens,
            "data.valid_fraction": 0,
            "optim.weight_decay": 0.1,
            "train.device": self.device,
            "train.precision": self.precision,
            "train.batch_size": self.batch,
            "train.micro_batch_size": self.micro_batch,
            "train.log_every": self.steps,
        }
        return ["--recipe", "gpt2", *(f"{key}={value}" for key, value in settings.items())]

    def for_peer(self) -> str:
        return json.dumps(dataclasses.asdict(self))

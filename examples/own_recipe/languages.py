"""Guesses a word's language from its letters. Run it with: runyard run job.yaml"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard import Batch, Draw, ModelConfig, Recipe, RecipeConfig


class Sizes(ModelConfig):
    width: int = 64
    dropout: float = 0.1


class Config(RecipeConfig):
    model: Sizes = Sizes()


class Classifier(nn.Module):
    def __init__(self, sizes: Sizes, classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, sizes.width, padding_idx=0)
        self.convolve = nn.Conv1d(sizes.width, sizes.width, kernel_size=3, padding=1)
        self.head = nn.Sequential(nn.Dropout(sizes.dropout), nn.Linear(sizes.width, classes))

    def forward(self, letters: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = self.convolve(self.embed(letters).mT).relu()  # (words, width, letters)
        logits = self.head((features * (letters != 0)[:, None]).amax(-1))
        # Sums, not means: the trainer divides by the count of the whole batch.
        loss = F.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "accuracy": (logits.argmax(-1) == labels).sum()}


class Languages(Recipe[Config]):
    Config = Config

    def read(self, files: list[Path]) -> list[list[str]]:
        pairs = [line.split() for file in files for line in file.read_text("utf-8").splitlines()]
        self.assets.setdefault("languages", sorted({language for language, _ in pairs}))
        return pairs

    def build_model(self) -> nn.Module:
        return Classifier(self.config.model, len(self.assets["languages"]))

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        languages, words = zip(*self.drawn(draw), strict=True)
        letters = nn.utils.rnn.pad_sequence([torch.tensor(list(word.encode())) for word in words], True)
        labels = torch.tensor([self.assets["languages"].index(language) for language in languages])
        return Batch({"letters": letters, "labels": labels}, count=len(words))

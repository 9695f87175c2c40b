"""Text classification with any encoder."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.units import count
from runyard.data.files import fingerprint
from runyard.data.hub_tokenizer import load_tokenizer
from runyard.data.splits import files_of_split, split_settings
from runyard.recipes.classifier import table
from runyard.recipes.classifier.config import ClassifierConfig
from runyard.train.batches import Batch, Draw
from runyard.train.config import SPLITS
from runyard.train.recipe import Recipe, Row
from runyard.train.sampling import SampleOptions, option
from runyard.train.weights.source import Source

if TYPE_CHECKING:
    from torch import nn

_AT_ONCE = 1024  # texts whose tokens are counted in one call


@dataclass(frozen=True, kw_only=True)
class Labelling(SampleOptions):
    prompt: tuple[str, ...] = option((), "A text to label. May be repeated; a pair is two in a row.")


class ClassifierRecipe(Recipe[ClassifierConfig]):
    Config = ClassifierConfig
    Options = Labelling
    metric, higher_is_better = "f1", True
    loads_pretrained = True
    pure_batches = True

    def __init__(self, config: ClassifierConfig, source: Source | None = None) -> None:
        super().__init__(config, source)
        if source is None:
            raise UserError("name the encoder, as in train.init_from=distilbert/distilbert-base-uncased.")
        if source.is_checkpoint and "classes" not in self.assets:
            raise UserError(
                f"{source.name} was not trained by the classifier recipe. Export it, and name that folder."
            )
        self._start, self.tokenizer = source, load_tokenizer(source.location)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        from runyard.recipes.classifier import model

        self._architecture = model.architecture(source)
        self._head_classes = model.classes_in(self._architecture)
        positions = getattr(self._architecture, "max_position_embeddings", None) or 0
        limits = (config.model.context, self.tokenizer.model_max_length, positions)
        self.context = self.tokenizer.model_max_length = min(limit for limit in limits if limit > 0)

    @property
    def classes(self) -> list[str]:
        return list(self.assets.get("classes", self._head_classes))

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        data, fingerprints = self.config.data, {}
        for split in self.splits_to_read(splits):
            files = files_of_split(f"data.{split}", split_settings(data.patterns))
            fingerprints[f"data.{split}"] = fingerprint(files)
            is_first = split == "train" and "classes" not in self.assets
            self.samples[split] = examples = table.read_examples(
                files, data, None if is_first else self.classes
            )
            if is_first:
                found = table.classes_of(examples, data.label)
                rarest, rows = Counter(example.label for example in examples).most_common()[-1]
                notice(f"There are {len(found):,} classes. The rarest, {rarest!r}, has {count(rows, 'row')}.")
                self.assets["classes"] = (
                    self._head_classes if set(found) == set(self._head_classes) else found
                )
            if cut := self._too_long(examples):
                notice(
                    f"data.{split}: {count(cut, 'text')} of {len(examples):,} cut to {self.context} tokens."
                )
            if split == "train" and not data.valid:
                self.samples["train"], self.samples["valid"] = table.split(
                    examples, data.valid_fraction, at_end=data.valid_from == "end"
                )
        self._numbers = {label: number for number, label in enumerate(self.classes)}
        return fingerprints

    def _too_long(self, examples: Sequence[table.Example]) -> int:
        starts = range(0, len(examples), _AT_ONCE)
        parts = ([example.texts for example in examples[start : start + _AT_ONCE]] for start in starts)
        encoded = (self.tokenizer(*map(list, zip(*part, strict=True)), verbose=False) for part in parts)
        return sum(len(ids) > self.context for part in encoded for ids in part["input_ids"])

    def _inputs(self, texts: Sequence[Sequence[str]]) -> dict[str, Any]:
        columns = map(list, zip(*texts, strict=True))
        return dict(self.tokenizer(*columns, padding=True, truncation=True, return_tensors="np"))

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        texts, labels = zip(*self.drawn(draw), strict=True)
        numbers = np.array([self._numbers[label] for label in labels])
        return Batch({**self._inputs(texts), "labels": numbers}, count=len(texts))

    def build_model(self) -> nn.Module:
        from runyard.recipes.classifier import model

        config = model.for_classes(self._architecture, self.classes, self.tokenizer.pad_token_id)
        if self._start.is_checkpoint:
            return model.blank(config)
        return model.pretrained(self._start, config, keeps_head=self.classes == self._head_classes)

    def save_assets(self, folder: Path) -> None:
        self.assets["classes"] = self.classes
        super().save_assets(folder)
        self._architecture.save_pretrained(folder)
        self._save_tokenizer(folder)

    def export(self, source: Source, folder: Path) -> None:
        from runyard.train.weights.masters import load_weights

        load_weights(model := self.build_model(), self.weights(source), source.name)
        network: Any = model.network
        network.save_pretrained(folder)
        self._save_tokenizer(folder)

    def _save_tokenizer(self, folder: Path) -> None:
        self.tokenizer("")  # which clears the last call's padding and truncation, or they would be saved
        self.tokenizer.save_pretrained(folder)

    def evaluate(self, draw: Draw, model: nn.Module) -> list[Row]:
        inputs = self.batch(draw, model).on(next(model.parameters()).device)
        labels = inputs.pop("labels")
        scores = model(**inputs).log_softmax(-1)
        losses = -scores.gather(1, labels[:, None])[:, 0]
        columns = zip(losses.tolist(), labels.tolist(), scores.argmax(-1).tolist(), strict=True)
        return [{"loss": loss, "label": label, "guess": guess} for loss, label, guess in columns]

    def summarize(self, rows: list[Row]) -> dict[str, float]:
        """F1 is the mean over the classes that occur or are guessed."""
        right = Counter(row["label"] for row in rows if row["label"] == row["guess"])
        named = Counter(itertools.chain.from_iterable((row["label"], row["guess"]) for row in rows))
        return {
            "loss": math.fsum(row["loss"] for row in rows) / len(rows),
            "accuracy": right.total() / len(rows),
            "f1": math.fsum(2 * right[label] / times for label, times in named.items()) / len(named),
        }

    def sample(self, model: nn.Module, options: Labelling) -> list[str]:
        each = len(self.config.data.text_columns)
        if not options.prompt or len(options.prompt) % each:
            raise UserError(f"give {'the text' if each == 1 else 'each text of a pair'} with --prompt TEXT.")
        texts = [options.prompt[start : start + each] for start in range(0, len(options.prompt), each)]
        inputs = Batch(self._inputs(texts), len(texts)).on(next(model.parameters()).device)
        chances, guesses = (part.tolist() for part in model(**inputs).softmax(-1).max(-1))
        return [
            f"{self.classes[guess]}\t{chance:.3f}" for guess, chance in zip(guesses, chances, strict=True)
        ]

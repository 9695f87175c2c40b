"""Trains the sentence VAE. Torch is imported only where a model is needed, so preparing is quick."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from runyard.base.console import notice, notice_once
from runyard.data.buckets import LengthBuckets
from runyard.data.formats import DOCUMENT_FORMATS
from runyard.data.holdout import held_places, share_of
from runyard.data.splits import split_settings
from runyard.data.token_cache import Corpus
from runyard.recipes.optimus.config import OptimusConfig
from runyard.recipes.optimus.options import LatentOptions
from runyard.recipes.optimus.schedule import kl_weight
from runyard.recipes.optimus.sentences import Sentences, fit_byte_pairs, read_sentences
from runyard.recipes.optimus.stacks import Stacks
from runyard.train.batches import Batch, Draw
from runyard.train.config import SPLITS
from runyard.train.recipe import Recipe, Row
from runyard.train.setup import total_steps
from runyard.train.weights.source import Source

if TYPE_CHECKING:
    from torch import nn

    from runyard.recipes.optimus.model import SentenceVAE

_SUMS = ("loss", "nll", "kl", "beta")
_PREVIEWS, _PREVIEW_TOKENS = 6, 24


class OptimusRecipe(Recipe[OptimusConfig]):
    Config = OptimusConfig
    Options = LatentOptions
    metric = "elbo"
    bf16_weights = True
    pure_batches = True
    follows_schedule = True

    stacks: Stacks  # comes with the source; without one, `prepare` makes it

    def __init__(self, config: OptimusConfig, source: Source | None = None) -> None:
        super().__init__(config, source)
        self.sentences: dict[str, Sentences] = {}
        if source is not None:
            self.stacks = Stacks.saved(config.model, source, self.assets)

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        data = self.config.data
        corpora = {
            split: Corpus.of_split(f"data.{split}", split_settings(data.patterns), data.encoding, data.field)
            for split in self.splits_to_read(splits)
        }
        if self.source is None:
            self.stacks = Stacks.new(self.config.model, lambda: fit_byte_pairs(corpora["train"], data))
        self.sentences = {
            split: read_sentences(corpus, data, self.stacks) for split, corpus in corpora.items()
        }
        if "train" in corpora and not data.valid:
            self._hold_back()
        if "train" in splits:
            self._check_schedule()
        tables = () if data.labelled else DOCUMENT_FORMATS
        return {corpus.key: corpus.recorded_fingerprint(tables) for corpus in corpora.values()}

    def size(self, split: str) -> int:
        return len(self.sentences.get(split, ()))

    def steps_per_epoch(self) -> float:
        return self._buckets.per_epoch if self.size("train") else 0

    def draw(self, objective: str, step: int) -> Draw:
        ids = self._buckets.ids(step)
        return Draw(
            objective, ids, range(step * len(ids), (step + 1) * len(ids)), self.config.train.seed, step
        )

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        sentences, size = self.sentences["train"], self.config.model.latent_size
        encoder_tokens, encoder_present = sentences.encoder.padded(draw.ids)
        decoder_tokens, decoder_present = sentences.decoder.padded(draw.ids)
        noise = [draw.generator(index).standard_normal(size, np.float32) for index in range(len(draw))]
        inputs = {
            "encoder_tokens": encoder_tokens,
            "encoder_present": encoder_present,
            "decoder_tokens": decoder_tokens,
            "decoder_present": decoder_present,
            "noise": np.stack(noise),
            "beta": self._beta(draw.step or 0),
        }
        return Batch(inputs, count=int(decoder_present[:, 1:].sum()), counts=dict.fromkeys(_SUMS, len(draw)))

    def build_model(self) -> nn.Module:
        from runyard.recipes.optimus.model import SentenceVAE
        from runyard.recipes.optimus.starting_weights import initialize

        model = SentenceVAE(self.stacks.encoder, self.stacks.decoder, self.config.model)
        if self.source is None:
            initialize(model, self.stacks)
        return model

    def check_source(self, source: Source) -> None:
        """It is a checkpoint, whose checksums and shapes were already checked."""

    def save_assets(self, folder: Path) -> None:
        self.assets.update(self.stacks.assets(self.config.model))
        super().save_assets(folder)
        self.stacks.save_tokenizers(folder)

    def evaluate(self, draw: Draw, model: nn.Module) -> list[Row]:
        from runyard.recipes.optimus.metrics import measure

        return [
            measure(cast("SentenceVAE", model), self.sentences[draw.stream], draw, self.config.eval.draws)
        ]

    def summarize(self, rows: list[Row]) -> dict[str, float]:
        from runyard.recipes.optimus.metrics import summarize

        return summarize(rows)

    def warnings(self, split: str, results: Row, step: int) -> Sequence[str]:
        from runyard.recipes.optimus.metrics import collapse_warning

        return [warning] if (warning := collapse_warning(results)) else []

    def previews(self, model: nn.Module) -> dict[str, str]:
        options = LatentOptions(count=_PREVIEWS, length=_PREVIEW_TOKENS)
        return {"prior": "\n".join(self.sample(model, options))}

    def sample(self, model: nn.Module, options: LatentOptions) -> Sequence[Any]:
        from runyard.recipes.optimus.latent_space import LatentSpace
        from runyard.recipes.optimus.sampling import sample

        return sample(LatentSpace(cast("SentenceVAE", model), self.stacks), options)

    @functools.cached_property
    def _buckets(self) -> LengthBuckets:
        train, lengths = self.config.train, self.sentences["train"].encoder.lengths()
        return LengthBuckets(lengths, train.batch_size, train.seed, shuffle=self.config.data.shuffle)

    @functools.cached_property
    def _schedule_steps(self) -> int:
        return self.config.optim.schedule_steps or total_steps(self)

    def _beta(self, step: int) -> float:
        model = self.config.model
        return kl_weight(
            step,
            steps=self._schedule_steps,
            beta=model.beta,
            ratio_zero=model.ratio_zero,
            ratio_increase=model.ratio_increase,
            cycles=model.cycles,
        )

    def _hold_back(self) -> None:
        data, whole = self.config.data, self.sentences["train"]
        number = share_of(len(whole), data.valid_fraction, data.max_held_back_sentences)
        held = held_places(len(whole), number, data.valid_fraction, at_end=data.valid_from == "end")
        self.sentences.update(train=whole.part(~held), valid=whole.part(held))

    def _check_schedule(self) -> None:
        steps, model = total_steps(self), self.config.model
        if not steps:
            return
        if (last := self._beta(steps - 1)) < model.beta:
            notice_once(
                f"warning: β ends at {last:.3g}, short of model.beta={model.beta:g}. Lower model.ratio_zero "
                "or model.ratio_increase, or train for more steps."
            )
        before = self.assets.get("schedule_steps", self._schedule_steps)
        if self.source is not None and self.source.continued and before != self._schedule_steps:
            notice(
                f"warning: the schedule of β covered {before:,} steps, and now covers "
                f"{self._schedule_steps:,}."
            )
        self.assets["schedule_steps"] = self._schedule_steps

"""Denoising, back-translation and supervised training, one update each. Preparing imports no torch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from safetensors.numpy import load_file, save_file

from runyard.data.files import fingerprint
from runyard.data.order import derive_seed
from runyard.recipes.umt import directions
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.datasets import Batches, DataSet
from runyard.recipes.umt.directions import Route
from runyard.recipes.umt.embeddings import StartingPoint, starting_point, vector_paths
from runyard.recipes.umt.inherit import fixed_settings, inherited_vocabulary
from runyard.recipes.umt.noise import add_noise
from runyard.recipes.umt.preparation import Preparation
from runyard.recipes.umt.sampling import TranslationOptions, translate_lines
from runyard.recipes.umt.schedules import is_better_higher, weight_at
from runyard.recipes.umt.scores import Translated, copying_warnings, score
from runyard.recipes.umt.settings import Decoding
from runyard.recipes.umt.texts import Integers
from runyard.recipes.umt.vocabulary import Vocabulary
from runyard.train.batches import Batch, Draw, Objective
from runyard.train.config import SPLITS
from runyard.train.recipe import Recipe, Row
from runyard.train.weights.source import Source

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import nn

    from runyard.optim.basic import Group, Optimizer
    from runyard.recipes.umt.model import Translator
    from runyard.recipes.umt.optimizers import Halves

_LEXICONS = "lexicons.safetensors"
_PREVIEWS = 5


class UMTRecipe(Recipe[UMTConfig]):
    Config = UMTConfig
    Options = TranslationOptions
    bf16_weights = True
    pure_batches = True  # back-translation uses `model`, so it stays in the trainer

    vocabulary: Vocabulary  # comes with the source; without one, `prepare` makes it

    def __init__(self, config: UMTConfig, source: Source | None = None) -> None:
        super().__init__(config, source)
        self.metric = config.train.metric or directions.metric_names(config)[0]
        self.higher_is_better = is_better_higher(self.metric)
        self.directions = {direction.name: direction for direction in directions.training_directions(config)}
        self.training_sets: dict[str, DataSet] = {}
        self.evaluation_sets: dict[str, dict[Route, DataSet]] = {}
        self._batches: dict[str, Batches] = {}
        self._start: StartingPoint | None = None
        self.lexicons: dict[str, Integers] = {}
        self._continuing: dict[str, NDArray[np.bool_]] = {}
        self._halves: Halves | None = None
        if source is not None:
            self.vocabulary = inherited_vocabulary(config, source, self.assets)
            if (saved := source.file(_LEXICONS)) is not None:
                self.lexicons = load_file(saved)

    # Data

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        config, is_new = self.config, self.source is None
        preparation = Preparation(config, None if is_new else self.vocabulary)
        self.vocabulary = preparation.vocabulary
        self.evaluation_sets = {
            split: preparation.evaluation_sets(split) for split in splits if split != "train"
        }
        if "train" not in splits or not (is_new or config.train.steps != 0):
            return preparation.fingerprints()
        self.training_sets = preparation.training_sets()
        for name, data in self.training_sets.items():
            seed, grouped = derive_seed(config.train.seed, name), config.data.group_by_length
            self._batches[name] = Batches(
                data.lengths(), config.train.batch_size, seed, group_by_length=grouped
            )
        self._continuing = {language: self.vocabulary.continuing(language) for language in config.data.langs}
        if not is_new and (self.lexicons or not config.objectives.pivot.word_by_word_steps):
            return preparation.fingerprints()
        start = starting_point(config, self.vocabulary, preparation.training_texts())
        self._start, self.lexicons = start if is_new else None, start.lexicons
        paths = vector_paths(config)
        return preparation.fingerprints() | ({"embeddings.files": fingerprint(paths)} if paths else {})

    def size(self, split: str) -> int:
        """An evaluation's samples are the sentences of each of its routes in turn."""
        if split == "train":
            return max(map(len, self.training_sets.values()), default=0)
        return sum(map(len, self.evaluation_sets.get(split, {}).values()))

    def steps_per_epoch(self) -> float:
        train = self.config.train
        size = train.epoch_size or self.size("train") * len(self.directions)
        return directions.epoch_steps(size, train.batch_size, len(self.directions))

    def draw(self, objective: str, step: int) -> Draw:
        ids, start = self._batches[objective].ids(step), step * self.config.train.batch_size
        return Draw(objective, ids, range(start, start + len(ids)), self.config.train.seed, step)

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        from runyard.recipes.umt.translating import paired

        direction, data = self.directions[draw.stream], self.training_sets[draw.stream]
        sources, route, held = data.sources(draw.ids), direction.route, None
        if direction.kind == "denoise":
            sources = self._noised(sources, route[0], draw)
        elif direction.kind == "pivot":
            pivot = self.config.objectives.pivot
            sources = self._back_translated(sources, route, draw, cast("Translator", model))
            held = "encoder" if not pivot.update_encoder else "decoder" if not pivot.update_decoder else None
        return paired(sources, data.targets(draw.ids), self.language_ids(*route[-2:]), held)

    def language_ids(self, source: str, target: str) -> tuple[int, int]:
        return self.config.data.langs.index(source), self.config.data.langs.index(target)

    def _noised(self, sentences: list[list[int]], language: str, draw: Draw) -> list[list[int]]:
        noise, continuing = self.config.objectives.denoise, self._continuing[language]
        return [add_noise(ids, continuing, noise, draw.generator(at)) for at, ids in enumerate(sentences)]

    def _back_translated(
        self, sentences: list[list[int]], route: Route, draw: Draw, model: Translator
    ) -> list[list[int]]:
        from runyard.recipes.umt.translating import translate

        pivot, (source, target) = self.config.objectives.pivot, route[:2]
        if (draw.step or 0) < pivot.word_by_word_steps:
            lexicon = self.lexicons[f"{source}-{target}"]
            return self._noised([lexicon[ids].tolist() for ids in sentences], target, draw)
        sampling: dict[str, Any] = {}
        if pivot.temperature is not None:
            seeds = [derive_seed(draw.seed, draw.stream, position) for position in draw.positions]
            sampling = {"temperature": pivot.temperature, "seed": seeds}
        greedy = Decoding(unknown=self.config.decode.unknown)
        return translate(model, sentences, self.language_ids(source, target), greedy, **sampling)

    # Model

    def build_model(self) -> nn.Module:
        from runyard.recipes.umt.initial_weights import freeze_tables, start_from
        from runyard.recipes.umt.model import Translator

        sizes = [len(self.vocabulary.tokens[language]) for language in self.config.data.langs]
        model = Translator(self.config.model, sizes)
        if self._start is not None:
            start_from(model, self._start, self.config)
        freeze_tables(model, self.config)
        return model

    def check_source(self, source: Source) -> None:
        """Its checksums and its settings were checked already."""

    def save_assets(self, folder: Path) -> None:
        self.assets["settings"] = fixed_settings(self.config)
        super().save_assets(folder)
        self.vocabulary.save(folder)
        if self.lexicons:
            save_file(self.lexicons, folder / _LEXICONS)

    # Optimization

    def objectives(self, step: int) -> Sequence[Objective]:
        weights = {name: weight_at(direction.weight, step) for name, direction in self.directions.items()}
        return [Objective(name, {"loss": weight}) for name, weight in weights.items() if weight]

    def clip_group(self, parameter: str) -> str:
        from runyard.recipes.umt.model import half_of

        return half_of(parameter)

    def lr_multiple(self, parameter: str) -> float:
        half = self.config.optim.decoder_lr_multiple if self.clip_group(parameter) == "decoder" else 1.0
        return half * (self.config.embeddings.lr_multiple if ".table" in parameter else 1.0)

    def optimizer(self, groups: list[Group], precision: str) -> Optimizer | None:
        from runyard.recipes.umt.optimizers import Halves

        if self.config.optim.encoder or self.config.optim.decoder:
            self._halves = Halves(self.config.optim, groups, precision)
        return self._halves

    def is_elementwise(self, parameter: str) -> bool:
        optim = self.config.optim
        return bool(getattr(optim, self.clip_group(parameter))) or optim.is_elementwise

    def logged(self, step: int) -> dict[str, float]:
        from runyard.recipes.umt.optimizers import InverseSqrtAdam

        encoder = self._halves.halves["encoder"] if self._halves else None
        return {"lr": encoder.rate(encoder.param_groups[0])} if isinstance(encoder, InverseSqrtAdam) else {}

    # Results

    def evaluate(self, draw: Draw, model: nn.Module) -> list[Row]:
        from runyard.recipes.umt.translating import paired, translate

        rows, start, translator = [], 0, cast("Translator", model)
        for route, data in self.evaluation_sets[draw.stream].items():
            ids = [index - start for index in draw.ids if 0 <= index - start < len(data)]
            start += len(data)
            if not ids:
                continue
            stages = [data.sources(ids)]
            for source, target in itertools.pairwise(route):
                stages.append(
                    translate(translator, stages[-1], self.language_ids(source, target), self.config.decode)
                )
            batch = paired(stages[-2], data.targets(ids), self.language_ids(*route[-2:]))
            sums = {"loss": float(batch.run(model)["loss"]), "pieces": batch.count}
            rows.append(
                {
                    "split": draw.stream,
                    "route": route,
                    "at": ids[0],
                    "first": stages[1],
                    "last": stages[-1],
                    **sums,
                }
            )
        return rows

    def summarize(self, rows: list[Row]) -> dict[str, float]:
        results = []
        for route, data in self.evaluation_sets[rows[0]["split"]].items():
            own = sorted((row for row in rows if tuple(row["route"]) == route), key=lambda row: row["at"])
            first, last = ([ids for row in own for ids in row[stage]] for stage in ("first", "last"))
            loss, pieces = (sum(row[name] for row in own) for name in ("loss", "pieces"))
            results.append(Translated(route, data, first, last, loss, pieces))
        return score(results, self.vocabulary)

    def warnings(self, split: str, results: Row, step: int) -> Sequence[str]:
        return copying_warnings(results, self.config.data.langs)

    def previews(self, model: nn.Module) -> dict[str, str]:
        """A table for each direction, of sentences from the shorter half of its validation set."""
        from runyard.recipes.umt.translating import translate

        tables, greedy = {}, Decoding(unknown=self.config.decode.unknown)
        for route, data in self.evaluation_sets["valid"].items():
            if len(route) > 2:
                continue
            ids = sorted({at * len(data) // (2 * _PREVIEWS) for at in range(_PREVIEWS)})
            sources, (source, target) = data.sources(ids), route
            made = translate(cast("Translator", model), sources, self.language_ids(*route), greedy)
            rows = [
                f"{self._text(given, source)}\t{self._text(found, target)}\t{self._text(wanted, target)}"
                for given, found, wanted in zip(sources, made, data.targets(ids), strict=True)
            ]
            tables[f"{source}-{target}"] = "\n".join(["source\ttranslation\treference", *rows])
        return tables

    def _text(self, ids: Sequence[int], language: str) -> str:
        return self.vocabulary.detokenize(self.vocabulary.words(ids, language), language)

    def sample(self, model: nn.Module, options: TranslationOptions) -> list[str]:
        return translate_lines(cast("Translator", model), self.vocabulary, self.config, options)

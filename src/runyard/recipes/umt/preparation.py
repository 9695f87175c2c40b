"""Reads what a config names: its texts, their vocabulary, and the data sets to train and evaluate on."""

import hashlib
from collections.abc import Sequence

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.token_cache import Corpus
from runyard.recipes.umt import directions
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.datasets import DataSet, check_readable, make_set, tokenizer_kind
from runyard.recipes.umt.directions import Route, Side
from runyard.recipes.umt.texts import Text, find_corpus, read_corpus
from runyard.recipes.umt.vocabulary import Vocabulary, fit_vocabulary
from runyard.train.config import SPLITS


class Preparation:
    def __init__(self, config: UMTConfig, vocabulary: Vocabulary | None) -> None:
        """Without a `vocabulary`, one is made from the training data."""
        self.config = config
        self._corpora: dict[Side, Corpus] = {}
        self._texts: dict[Side, Text] = {}
        self._sets: dict[tuple[Sequence[Side], str], DataSet] = {}
        if vocabulary is None:
            self._kind = tokenizer_kind(config.data, [self._corpus(side) for side in self._training_sides()])
            vocabulary = fit_vocabulary(config, self._kind, self.training_texts())
        self._kind, self.vocabulary = vocabulary.kind, vocabulary

    def training_texts(self) -> list[Text]:
        return [self._text(side) for side in self._training_sides()]

    def training_sets(self) -> dict[str, DataSet]:
        """By objective."""
        self._training_sides()
        return {
            direction.name: self._set(directions.training_sides(self.config.data, direction), "train")
            for direction in directions.training_directions(self.config)
        }

    def evaluation_sets(self, split: str) -> dict[Route, DataSet]:
        data, routes = self.config.data, directions.evaluation_routes(self.config, split)
        others = (getattr(splits, split) for splits in (*data.mono.values(), *data.parallel.values()))
        if data.patterns(split) and any(others):
            notice(f"note: data.{split} takes the place of the {split} files of data.mono and data.parallel.")
        return {route: self._set(sides, split).by_length() for route, sides in routes.items()}

    def fingerprints(self) -> dict[str, str]:
        """Of each setting that was read. One with XX counts with its files in all of its languages."""
        data, found = self.config.data, {}
        sides = {*self._corpora, *directions.mono_sets(data, "train").values()}
        sides |= {pair[0] for split in SPLITS for pair in directions.parallel_sets(data, split).values()}
        for key in sorted({side.key for side in self._corpora}):
            parts = [self._corpus(side).fingerprint for side in sorted(sides) if side.key == key]
            found[key] = f"sha256:{hashlib.sha256(' '.join(parts).encode()).hexdigest()}"
        return found

    def _training_sides(self) -> list[Side]:
        data, trained = self.config.data, directions.training_directions(self.config)
        if not (
            sides := [side for direction in trained for side in directions.training_sides(data, direction)]
        ):
            raise UserError(
                "data.train is not set. Add data.train=train.XX, where XX stands for each of data.langs "
                f"({','.join(data.langs)}), or give --mono_dataset."
            )
        return sorted(set(sides))

    def _corpus(self, side: Side) -> Corpus:
        if side not in self._corpora:
            evaluated = self._evaluated_sides()
            self._corpora[side] = find_corpus(
                side, self.config.data.encoding, [] if side in evaluated else evaluated
            )
        return self._corpora[side]

    def _evaluated_sides(self) -> list[Side]:
        data, splits = self.config.data, ("valid", "test")
        sides = {side for split in splits for side in directions.mono_sets(data, split).values()}
        sides |= {pair[0] for split in splits for pair in directions.parallel_sets(data, split).values()}
        return sorted(sides)

    def _text(self, side: Side) -> Text:
        if side not in self._texts:
            check_readable(corpus := self._corpus(side), self.config.data, self._kind)
            self._texts[side] = read_corpus(corpus, side.language, already_split=self._kind == "pieces")
        return self._texts[side]

    def _set(self, sides: Sequence[Side], split: str) -> DataSet:
        if (mirrored := self._sets.get((sides[::-1], split))) is not None:
            return DataSet(mirrored.texts[::-1], mirrored.encoded[::-1], mirrored.lines)
        if (sides, split) not in self._sets:
            texts = [self._text(side) for side in sides]
            self._sets[sides, split] = make_set(sides, texts, self.vocabulary, self.config.data, split)
        return self._sets[sides, split]

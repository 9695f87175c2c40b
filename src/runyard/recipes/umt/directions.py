"""What a config trains and evaluates, and on which files. Loads without torch or numpy."""

import itertools
import math
from typing import Literal, NamedTuple

from runyard.recipes.umt.schedules import Weight, is_zero
from runyard.recipes.umt.settings import TranslationData, UMTSettings

EACH_LANGUAGE = "XX"

Kind = Literal["parallel", "back", "denoise", "pivot"]
KINDS: tuple[Kind, ...] = ("parallel", "back", "denoise", "pivot")  # in the order of their updates

Route = tuple[str, ...]
"""The languages that a sentence passes through."""


class Side(NamedTuple):
    """The files of one language in a data set."""

    key: str
    patterns: tuple[str, ...]
    language: str
    is_template: bool = False  # whether XX stands for the language


class Direction(NamedTuple):
    """One objective. It learns to write the last language of its route from the one before."""

    kind: Kind
    route: Route
    weight_key: str
    weight: Weight

    @property
    def name(self) -> str:
        return "-".join(("back", *self.route) if self.kind == "back" else self.route)

    @property
    def written(self) -> str:
        return self.route[0] if self.kind == "denoise" else "-".join(self.route)


def mono_sets(data: TranslationData, split: str) -> dict[str, Side]:
    """By language. `data.train` is monolingual, while `data.valid` and `data.test` are parallel."""
    if shorthand := data.patterns(split):
        sides = {language: Side("data.train", tuple(shorthand), language, True) for language in data.langs}
        return sides if split == "train" else {}
    return {
        language: Side(f"data.mono.{language}.{split}", _tuple(paths), language)
        for language, splits in data.mono.items()
        if (paths := getattr(splits, split))
    }


def parallel_sets(data: TranslationData, split: str) -> dict[Route, tuple[Side, Side]]:
    """By direction, so each pair is there twice. Sorted."""
    if split != "train" and (shorthand := data.patterns(split)):
        pairs = dict.fromkeys(itertools.combinations(data.langs, 2), (f"data.{split}", tuple(shorthand)))
    else:
        pairs = {
            (pair.partition("-")[0], pair.partition("-")[2]): (f"data.parallel.{pair}.{split}", _tuple(paths))
            for pair, splits in data.parallel.items()
            if (paths := getattr(splits, split))
        }
    return {
        (source, target): (Side(*pairs[pair], source, True), Side(*pairs[pair], target, True))
        for pair in sorted(pairs, key=sorted)
        for source, target in (pair, pair[::-1])
    }


def back_sets(data: TranslationData) -> dict[Route, tuple[Side, Side]]:
    sets: dict[Route, tuple[Side, Side]] = {}
    for name, files in data.back.items():
        source, target = name.split("-")
        sets[source, target] = (
            Side(f"data.back.{name}.source", _tuple(files.source), source),
            Side(f"data.back.{name}.target", _tuple(files.target), target),
        )
    return sets


def training_directions(config: UMTSettings) -> list[Direction]:
    """In the order of their updates."""
    directions = []
    for kind in KINDS:
        task = getattr(config.objectives, kind)
        if task.directions is None:
            routes = [] if task.weight is not None and is_zero(task.weight) else _possible(config.data, kind)
        else:
            routes = [
                (name, name) if kind == "denoise" else tuple(name.split("-")) for name in task.directions
            ]
        for route in routes:
            field = "autoencoding_weight" if kind == "pivot" and route[1] == route[2] else "weight"
            weight = 1.0 if getattr(task, field) is None else getattr(task, field)
            directions.append(Direction(kind, route, f"objectives.{kind}.{field}", weight))
    return directions


def training_sides(data: TranslationData, direction: Direction) -> tuple[Side, ...]:
    """One side for monolingual data, two for a source and a target, none if the data is missing."""
    first, last = direction.route[0], direction.route[-1]
    if direction.kind == "back":
        return back_sets(data).get((first, last), ())
    if first != last:
        return parallel_sets(data, "train").get((first, last), ())
    return (side,) if (side := mono_sets(data, "train").get(first)) else ()


def has_validation_files(data: TranslationData) -> bool:
    return bool(mono_sets(data, "valid") or parallel_sets(data, "valid"))


def evaluation_routes(config: UMTSettings, split: str) -> dict[Route, tuple[Side, ...]]:
    """Each route with its data. Without validation files, that is training data that is held back."""
    data = config.data
    if split == "valid" and not has_validation_files(data) and data.valid_fraction:
        split = "train"
    pairs, mono = parallel_sets(data, split), mono_sets(data, split)
    routes: dict[Route, tuple[Side, ...]] = dict(pairs)
    for direction in training_directions(config):
        if direction.kind != "pivot" or not config.decode.round_trips:
            continue
        first, _, last = direction.route
        if (first, last) in pairs:
            routes[direction.route] = pairs[first, last]
        elif first == last and first in mono:
            routes[direction.route] = (mono[first],)
        elif first == last and (sides := next((pairs[pair] for pair in pairs if pair[0] == first), None)):
            routes[direction.route] = sides[:1]
    return routes


def metric_names(config: UMTSettings) -> list[str]:
    """The validation results that can pick the best checkpoint. The first is the default."""
    routes = evaluation_routes(config, "valid")
    names = ["bleu", "loss"] if any(len(route) == 2 for route in routes) else ["loss"]
    for route in routes:
        kinds = ("bleu", "ppl", "sacrebleu") if len(route) == 2 else ("bleu", "ppl")
        names += ["_".join((kind, *route)) for kind in kinds]
    return names


def epoch_steps(epoch_size: int, batch_size: int, directions: int) -> int:
    """As in the original, every direction counts a whole batch, even while its weight is 0."""
    return math.ceil(epoch_size / (batch_size * max(1, directions)))


def _possible(data: TranslationData, kind: Kind) -> list[Route]:
    if kind in ("parallel", "back"):
        return list(parallel_sets(data, "train") if kind == "parallel" else back_sets(data))
    with_text = [language for language in data.langs if language in mono_sets(data, "train")]
    if kind == "denoise":
        return [(language, language) for language in with_text]
    return [(own, other, own) for own in with_text for other in data.langs if other != own]


def _tuple(paths: str | list[str]) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else tuple(paths)

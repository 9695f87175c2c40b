"""From pictures to cached regions, by the method that the settings choose."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.units import count
from runyard.data.hub import revisions_read
from runyard.data.pictures.read import BadImage, Stored
from runyard.recipes.vilbert import precomputed
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.grid import patches
from runyard.recipes.vilbert.regions import RegionCache, Regions, content_digests, digest_of
from runyard.train.weights.source import Source

Extractor = Callable[[Stored], Regions]

_SHOWN = 5  # of the pictures that cannot be read


def method_of(data: QuestionData) -> dict[str, Any]:
    """The settings that decide what a model's regions mean."""
    if data.features:
        return {"regions": "features"}
    if data.regions == "patches":
        return {"regions": "patches", "image_size": data.side, "patch_size": data.patch_size}
    name = data.vision_model_name
    method: dict[str, Any] = {
        "regions": data.regions,
        "image_size": data.side,
        "vision_model": os.path.basename(name) if os.path.isabs(name) else name,  # a folder may move
    }
    if data.regions == "detector":
        method |= {"max_regions": data.max_regions, "min_score": data.min_score}
    return method


def open_extractor(data: QuestionData, device: str) -> Extractor:
    if data.features:
        return lambda file: precomputed.read_single(file.path, data.max_regions)
    if data.regions == "patches":
        return functools.partial(patches, side=data.side, size=data.patch_size)
    from runyard.recipes.vilbert.vision import Detector, Grid

    return (Detector if data.regions == "detector" else Grid)(data, device)


class Gallery:
    """The regions of some pictures. Making one computes those that the cache lacks."""

    def __init__(self, images: Sequence[Stored], data: QuestionData, device: str) -> None:
        if data.features:
            self._cache, keys, self._origin = precomputed.cached(images, data)
        else:
            keys, self._origin = content_digests(images), ""
            self._cache = RegionCache(
                (method_of(data), _model_digests(data)), {image.path for image in images}
            )
            lacking = {key: image for key, image in zip(keys, images, strict=True) if key not in self._cache}
            if lacking:
                cached = len(set(keys)) - len(lacking)
                known = f"; {cached:,} more are cached" if cached else ""
                notice(f"Computing the regions of {count(len(lacking), 'picture')}, once{known}.")
                self._cache.fill(_computed(lacking, open_extractor(data, device)), len(lacking))
        self._keys = dict(zip(images, keys, strict=True))

    def __getitem__(self, image: Stored) -> Regions:
        return self._cache[self._keys[image]]

    def digest(self, image: Stored) -> str:
        """Changes with the picture's content, and not with its place."""
        return self._origin + self._keys[image]


def _model_digests(data: QuestionData) -> str | None:
    """The weights of a folder, or of a branch on the Hub, may be replaced under the same name."""
    if data.regions == "patches":
        return None
    source = Source(data.vision_model_name, "data.vision_model", is_checkpoint=False)
    if os.path.isdir(source.location):
        return digest_of(content_digests([Stored(file) for file in source.weight_files()]))
    source.file("config.json")
    return revisions_read().get(source.location)


def _computed(images: dict[str, Stored], extract: Extractor) -> Iterator[tuple[str, Regions]]:
    """Goes on past a bad picture, so that hours of work end with the list of all of them."""
    problems = []
    for key, image in images.items():
        try:
            yield key, extract(image)
        except BadImage as error:
            problems.append(str(error))
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        lines = [*problems[:_SHOWN], *["..."][: len(problems) > _SHOWN]]
        raise UserError("\n  ".join([f"{len(problems):,} pictures cannot be read:", *lines]))

"""From the settings of a recipe for pictures to its checked splits. Loads without torch."""

import functools
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runyard.base.units import count
from runyard.data.cache import cached_folder
from runyard.data.holdout import share_of
from runyard.data.order import shuffled_ids
from runyard.data.pictures import shapes
from runyard.data.pictures.captions import Found, find_captioned, find_pictures
from runyard.data.pictures.read import Stored
from runyard.data.pictures.sets import LAYOUT, ImageSet, listing
from runyard.data.splits import items_of_split, split_settings
from runyard.recipes.common.picture_config import ImageData


@dataclass
class ImageSplits:
    read: list[ImageSet] = field(default_factory=list)  # one for each setting
    splits: dict[str, ImageSet] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_splits(data: ImageData, splits: Sequence[str], *, captioned: bool) -> ImageSplits:
    @functools.cache
    def find(key: str, *patterns: str) -> Found:
        return find_captioned(key, patterns, data.encoding) if captioned else find_pictures(key, patterns)

    result = ImageSplits()
    for split in splits:
        key, patterns = f"data.{split}", data.patterns(split)
        if split == "train" and not patterns and data.shapes:
            patterns = [str(_drawn_shapes(data.shapes, data.image_size))]
        found, settings = find(key, *patterns), {**split_settings(data.patterns), key: patterns}
        own = items_of_split(key, settings, lambda key, given: find(key, *given).captions, Stored.identity)
        everything = ImageSet.of(key, own, [found.captions[picture] for picture in own])
        images, problems = everything.readable(skip=data.skip_bad_images)
        result.warnings += found.warnings
        if problems:
            what = f"{count(len(problems), 'picture')} that cannot be read"
            result.warnings.append(f"{key} leaves out {what}:{listing(problems)}")
        result.read.append(images)
        result.splits[split] = images
    if "train" in result.splits and not data.valid:
        whole = result.splits["train"]
        number = share_of(len(whole), data.valid_fraction, data.max_held_back_images)
        kept, held = set_apart(whole, number, at_end=data.valid_from == "end")
        result.splits.update(train=kept, valid=held)
    return result


def set_apart(images: ImageSet, number: int, *, at_end: bool = False) -> tuple[ImageSet, ImageSet]:
    """The rest, and this many. They come from all over, since files are often sorted by subject."""
    size = len(images)
    chosen = set(range(size - number, size) if at_end else shuffled_ids(range(number), size, seed=0))
    rest = [row for row in range(len(images)) if row not in chosen]
    return images.subset(rest), images.subset(sorted(chosen))


def _drawn_shapes(number: int, size: int) -> Path:
    def draw(draft: Path) -> None:
        with zipfile.ZipFile(draft / "shapes.zip", "w") as archive:
            for name, content in shapes.shape_files(number, size):
                archive.writestr(name, content)

    return cached_folder("images", f"{LAYOUT} shapes {number} {size}", draw, "data.shapes") / "shapes.zip"

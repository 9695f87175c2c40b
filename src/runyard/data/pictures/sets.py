"""A setting's pictures with their captions: checked once, and decoded on all cores. Loads without torch."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.processes import usable_cpus
from runyard.base.readers import Readers
from runyard.base.units import count
from runyard.data.cache import cached_folder, readers_in_cache
from runyard.data.pictures.read import BadImage, Pixels, Stored, load_image, load_square

T = TypeVar("T")

LAYOUT = 1  # part of every key in the cache; raise it when the same files would give other pixels
_NOTICEABLE = 10_000  # pictures
_AT_ONCE = 256  # pictures
_NAMED = 10  # files in a warning


@dataclass(frozen=True)
class ImageSet:
    key: str  # the setting, such as `data.train`
    images: Sequence[Stored]
    captions: Sequence[Sequence[str]]  # of each picture
    digests: Sequence[str]  # of each picture's file

    @classmethod
    def of(cls, key: str, images: Sequence[Stored], captions: Sequence[Sequence[str]]) -> Self:
        return cls(key, images, captions, [each for part in _in_threads(_digest, images) for each in part])

    def __len__(self) -> int:
        return len(self.images)

    @functools.cached_property
    def digest(self) -> str:
        """Depends on the pictures' contents and order, not on where they are."""
        return hashlib.sha256("".join(self.digests).encode()).hexdigest()

    @functools.cached_property
    def readers(self) -> Readers:
        return readers_in_cache({image.path for image in self.images})

    def subset(self, rows: Sequence[int]) -> Self:
        images, captions = [self.images[row] for row in rows], [self.captions[row] for row in rows]
        return type(self)(self.key, images, captions, [self.digests[row] for row in rows])

    def readable(self, *, skip: bool) -> tuple[Self, list[str]]:
        """The pictures that decode, and what is wrong with each of the others if they may be skipped."""

        def check(draft: Path) -> None:
            problems = [each for part in self._each("Checking", _problem) for each in part]
            (draft / "bad.json").write_text(json.dumps([row for row, text in enumerate(problems) if text]))

        entry = cached_folder("images", f"{LAYOUT} check {self.digest}", check, self.key, self.readers)
        bad = set(json.loads((entry / "bad.json").read_text()))
        # The cache holds no messages, since the same bytes may have moved.
        problems = [_problem(self.images[row]) for row in sorted(bad)]
        if len(bad) == len(self):
            raise UserError(f"{self.key}: no picture can be read.{listing(problems)}")
        if bad and not skip:
            raise UserError(
                f"{self.key}: {count(len(bad), 'picture')} cannot be read. Mend the files, or leave them out "
                f"with data.skip_bad_images=true.{listing(problems)}"
            )
        return self.subset([row for row in range(len(self)) if row not in bad]), problems

    def batches(self, size: int, doing: str) -> Iterator[Pixels]:
        """All pictures in order, as squares of this size, some at a time."""
        digests = iter(self.digests)
        for part in self._each(doing, lambda image: (load_square(image, size), _digest(image), image)):
            for _, digest, image in part:
                if digest != next(digests):
                    raise UserError(f"{self.key}: {image} changed while it was being read; try again.")
            yield np.stack([pixels for pixels, _, _ in part])

    def pixels(self, size: int) -> Pixels:
        """(N, size, size, 3), mapped from the cache."""

        def decode(draft: Path) -> None:
            with (draft / "pixels").open("wb") as file:
                for batch in self.batches(size, "Decoding"):
                    file.write(batch.data)

        entry = cached_folder(
            "images", f"{LAYOUT} pixels {size} {self.digest}", decode, self.key, self.readers
        )
        return np.memmap(entry / "pixels", np.uint8, "r", shape=(len(self), size, size, 3))

    def _each(self, doing: str, work: Callable[[Stored], T]) -> Iterator[list[T]]:
        for number, part in enumerate(_in_threads(work, self.images)):
            if len(self) > _NOTICEABLE and number % (_NOTICEABLE // _AT_ONCE) == 0:
                notice(f"{doing} {self.key}: {number * _AT_ONCE:,} of {len(self):,} pictures")
            yield part


def listing(lines: Sequence[object]) -> str:
    """The first few, each on a line of its own, to end a message with."""
    more = f"\n  and {len(lines) - _NAMED:,} more" if len(lines) > _NAMED else ""
    return "".join(f"\n  {line}" for line in lines[:_NAMED]) + more


def _in_threads(work: Callable[[Stored], T], images: Sequence[Stored]) -> Iterator[list[T]]:
    with ThreadPoolExecutor(min(16, usable_cpus())) as pool:
        for start in range(0, len(images), _AT_ONCE):
            part = images[start : start + _AT_ONCE]
            # A zip's members share one file, whose count of readers has no lock, and they are mostly small.
            yield list((map if any(image.member for image in part) else pool.map)(work, part))


def _digest(image: Stored) -> str:
    try:
        return hashlib.sha256(image.read()).hexdigest()
    except UserError:  # reported when it is checked
        return "unreadable"


def _problem(image: Stored) -> str:
    try:
        load_image(image, at_least=1)
    except BadImage as error:
        return str(error)
    return ""

"""A question about a picture, and the pictures that questions may name."""

import functools
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec

from runyard.base.errors import UserError
from runyard.data.files import find_files
from runyard.data.pictures.archives import ARCHIVES
from runyard.data.pictures.read import SUFFIXES, Stored, members
from runyard.recipes.vilbert.scoring import answer_type

_NUMBERED = re.compile(r"0*(\d+)|.*\D(\d{12})")


class Question(msgspec.Struct, frozen=True, gc=False):
    id: int | str
    text: str
    image: Stored
    answers: tuple[str, ...] = ()  # none in a test set
    commonest: str = ""
    answer_type: str = ""


def answered(number: int | str, text: str, image: Stored, answers: Sequence[str], kind: str = "") -> Question:
    """For data that names neither the commonest answer nor, as a rule, its type."""
    if not answers:
        return Question(number, text, image)
    commonest = Counter(answers).most_common(1)[0][0]
    return Question(number, text, image, tuple(answers), commonest, kind or answer_type(commonest))


def image_id(name: str) -> str:
    """`COCO_train2014_000000458752.jpg` and `458752.npz` are both 458752. Any other name is its stem."""
    path = PurePosixPath(name)
    stem = (path.with_suffix("") if path.suffix.lower() == ".npz" else path).name
    stem = os.path.splitext(stem)[0] if stem.lower().endswith(SUFFIXES) else stem
    return str(int(found[1] or found[2])) if (found := _NUMBERED.fullmatch(stem)) else stem


class Album:
    """The pictures in some folders and zips, at any depth. They are listed when the first is asked for."""

    def __init__(self, places: Sequence[str], *, has_features: bool) -> None:
        """With `has_features` no picture is read, so none need exist."""
        self._places, self._has_features = places, has_features
        self._found: dict[str, Stored] = {}

    def numbered(self, number: int | str) -> Stored:
        """Raises KeyError, with what is wrong as the end of a sentence that names the image."""
        if (name := str(number)) not in self._found:
            self._found[name] = (
                Stored(Path(self._places[0], name))  # each folder of easy-VQA counts from 0
                if self._has_features
                else self._only(self._by_id.get(image_id(name), []))
            )
        return self._found[name]

    def named(self, name: str) -> Stored:
        """By a path, which may be absolute or start inside any of the places. Raises as `numbered` does."""
        path = PurePosixPath(os.path.expanduser(name.replace("\\", "/")))
        if self._has_features:
            return Stored(Path(path))
        if name not in self._found:
            direct = [file for place in self._places if os.path.isfile(file := Path(place, path))]
            self._found[name] = Stored(direct[0]) if direct else self._only(self._ending_in(path))
        return self._found[name]

    def _ending_in(self, path: PurePosixPath) -> list[Stored]:
        return [
            image
            for image in self._by_id.get(image_id(path.name), [])
            if image.place.parts[-len(path.parts) :] == path.parts or not path.suffix
        ]

    def _only(self, images: list[Stored]) -> Stored:
        # An archive is often left beside the folder that it was unpacked into.
        images = [image for image in images if image.member is None] or images
        if not images:
            raise KeyError(
                f"which is not in {' or '.join(self._places)}. Give the pictures' folder as data.images=PATH"
            )
        if len(images) > 1 and len({_content(image) for image in images}) > 1:
            raise KeyError(f"which could be {images[0]} or {images[1]}")
        return images[0]

    @functools.cached_property
    def _by_id(self) -> dict[str, list[Stored]]:
        listed: dict[str, list[Stored]] = {}
        for image in stored_in("data.images", self._places):
            if (name := image.member or image.path.name).lower().endswith(SUFFIXES):
                listed.setdefault(image_id(name), []).append(image)
        return listed


def stored_in(key: str, places: Sequence[str]) -> list[Stored]:
    """Every file, with the members of each archive in its place."""
    return [
        stored
        for file in find_files(key, places, keep_empty=True)
        for stored in (members(file) if file.name.lower().endswith(ARCHIVES) else [Stored(file)])
    ]


def missing_image(place: str, image: int | str, problem: KeyError) -> UserError:
    return UserError(f"{place} is about the image {image}, {problem.args[0]}.")


def _content(image: Stored) -> bytes:
    with image.open() as file:
        return file.read()

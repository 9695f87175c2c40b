"""Finds pictures and their captions: same-named .txt or .json files, or COCO's JSON. Loads without torch."""

import contextlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import msgspec

from runyard.base.errors import UserError
from runyard.base.text import SAVE_AS_UTF8, text_of
from runyard.base.units import count
from runyard.data.files import find_files
from runyard.data.pictures.archives import ARCHIVES
from runyard.data.pictures.read import SUFFIXES, Stored, members
from runyard.data.pictures.sets import listing

_NAME_THE_ENCODING = "Name its encoding, such as data.encoding=cp1252 or utf-16-le, or save it as UTF-8."
_COCO_WORDS = {"data.train": "train", "data.valid": "val", "data.test": "test"}


@dataclass
class Found:
    captions: dict[Stored, list[str]] = field(default_factory=dict)  # by picture, in a fixed order
    warnings: list[str] = field(default_factory=list)


def find_pictures(key: str, patterns: Sequence[str]) -> Found:
    """Every picture, whether or not it has a caption. None is read."""
    if not (pictures := _ending(_files(key, patterns), *SUFFIXES)):
        raise _no_pictures(key, patterns)
    return Found({picture: [] for picture in pictures})


def find_captioned(key: str, patterns: Sequence[str], encoding: str = "utf-8") -> Found:
    """The pictures that have captions, and warnings about all else."""
    files = _files(key, patterns)
    pictures, only_listed = _ending(files, *SUFFIXES), False
    named = [file for file in _ending(files, ".json") if str(file) in patterns]
    tables = named or [file for file in _ending(files, ".json") if "captions" in file.place.name.lower()]
    if tables and not pictures:  # COCO keeps `annotations` beside the folders of pictures
        folder = tables[0].path.parent
        folder = folder.parent if folder.name == "annotations" else folder
        pictures, only_listed = _ending(_files(key, [str(folder)]), *SUFFIXES), True
    if not pictures:
        raise _no_pictures(key, patterns)
    if not named:
        tables, pictures = _of_this_split(key, tables, pictures)
    pairing = _Pairing(pictures)
    pairing.add_files(_ending(files, ".txt"), encoding)
    for table in tables:
        pairing.add_table(table)
    pairing.add_metadata(_ending(files, ".json"))
    if not pairing.captions:
        raise UserError(
            f"{key}: none of the {count(len(pictures), 'picture')} in {', '.join(patterns)} has a caption. "
            f"Give {pictures[0].place.name} one in {pictures[0].place.stem}.txt, or add COCO's captions JSON."
            + listing([f"{name} (its name clashes)" for name in pairing.clashing])
        )
    left_out: dict[str, Sequence[object]] = {
        "pictures without a caption": [] if only_listed else pairing.free,
        "captions without a picture": pairing.orphans,
        "files whose names clash, so that it is unclear which belong together": pairing.clashing,
    }
    return Found(
        {picture: pairing.captions[picture] for picture in pictures if picture in pairing.captions},
        [
            f"{key} leaves out {what} ({len(names):,}):{listing(names)}"
            for what, names in left_out.items()
            if names
        ],
    )


class _CocoImage(msgspec.Struct):
    id: int | str
    file_name: str


class _CocoCaption(msgspec.Struct):
    image_id: int | str
    caption: str


class _Coco(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoCaption]


class _Metadata(msgspec.Struct):
    caption: str


class _Pairing:
    def __init__(self, pictures: list[Stored]) -> None:
        self._pictures = pictures
        self.captions: dict[Stored, list[str]] = {}
        self.orphans: list[object] = []
        self.clashing: list[Stored] = []

    @property
    def free(self) -> list[Stored]:
        taken = {*self.captions, *self.clashing}
        return [picture for picture in self._pictures if picture not in taken]

    def add_files(self, texts: list[Stored], encoding: str) -> None:
        """A caption's file belongs to the picture beside it, or else to the only one of its name anywhere."""
        for key_of in (_folder_and_stem, _stem):
            pictures, unpaired = _grouped(self.free, key_of), []
            for key, files in _grouped(texts, key_of).items():
                if key not in pictures:
                    unpaired += files
                elif len(files) > 1 or len(pictures[key]) > 1:
                    self.clashing += pictures[key] + files
                elif lines := _tidy(_text(files[0], encoding).split("\n")):
                    self.captions[pictures[key][0]] = lines
            texts = unpaired
        self.orphans += texts

    def add_metadata(self, files: list[Stored]) -> None:
        """WebDataset may have a picture's caption in the JSON file beside it."""
        beside = {_folder_and_stem(file): file for file in files}
        for key, pictures in _grouped(self.free, _folder_and_stem).items():
            if key in beside and len(pictures) == 1:
                with contextlib.suppress(msgspec.DecodeError):  # listed among those without a caption
                    found = msgspec.json.decode(_text(beside[key], "utf-8"), type=_Metadata)
                    if lines := _tidy([found.caption]):
                        self.captions[pictures[0]] = lines

    def add_table(self, table: Stored) -> None:
        """A picture that has captions already keeps those."""
        try:
            coco = msgspec.json.decode(_text(table, "utf-8"), type=_Coco, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UserError(f"{table} is not in the form of COCO's captions: {error}.") from None
        names, lines = {str(image.id): image.file_name for image in coco.images}, defaultdict(list)
        for annotation in coco.annotations:
            lines[str(annotation.image_id)].append(annotation.caption)
        pictures, clashing = (
            _grouped(self._pictures, lambda file: _plain(file.place.name)),
            set(self.clashing),
        )
        for number, captions in lines.items():
            name = PurePosixPath(_plain(names.get(number, f"image {number}")).replace("\\", "/"))
            found = pictures.get(name.name, [])
            if len(found) > 1:
                found = [one for one in found if one.place.parts[-len(name.parts) :] == name.parts] or found
            if not found:
                self.orphans.append(f"{name} in {table}")
            elif len(found) > 1:
                self.clashing += [one for one in found if one not in self.captions and one not in clashing]
            elif found[0] not in clashing and (tidy := _tidy(captions)):
                self.captions.setdefault(found[0], tidy)


def _files(key: str, patterns: Sequence[str]) -> list[Stored]:
    """An archive stands for its members, but for those that lie unpacked in the same folder."""
    files = []
    for one in [[pattern] for pattern in patterns] or [[]]:  # `find_files` explains a setting that is empty
        found = [Stored(path) for path in find_files(key, one, keep_empty=True)]
        packed = [member for archive in _ending(found, *ARCHIVES) for member in members(archive.path)]
        loose = {_name_and_size(file) for file in found} if packed else set()
        files += found + [member for member in packed if _name_and_size(member) not in loose]
    return list(dict.fromkeys(files))


def _name_and_size(file: Stored) -> Hashable:
    return _plain(file.place.name), file.size()


def _of_this_split(
    key: str, tables: list[Stored], pictures: list[Stored]
) -> tuple[list[Stored], list[Stored]]:
    """A COCO folder holds captions_train2017.json and captions_val2017.json, with a folder for each."""
    own = [table for table in tables if _COCO_WORDS[key] in table.place.stem.lower()] or tables
    others = {table.place.stem.removeprefix("captions_") for table in tables if table not in own}
    return own, [picture for picture in pictures if picture.place.parent.name not in others] or pictures


def _text(file: Stored, encoding: str) -> str:
    remedy = _NAME_THE_ENCODING if _ending([file], ".txt") else SAVE_AS_UTF8
    return text_of(file.read(), file, encoding, remedy).replace("\r", "\n")


def _tidy(lines: Iterable[str]) -> list[str]:
    return [" ".join(words) for line in lines if (words := line.replace("\0", " ").split())]


def _ending(files: Iterable[Stored], *suffixes: str) -> list[Stored]:
    return [file for file in files if (file.member or file.path.name).lower().endswith(suffixes)]


def _grouped(files: Iterable[Stored], key_of: Callable[[Stored], Hashable]) -> dict[Hashable, list[Stored]]:
    groups: dict[Hashable, list[Stored]] = {}
    for file in files:
        groups.setdefault(key_of(file), []).append(file)
    return groups


def _folder_and_stem(file: Stored) -> Hashable:
    return str(file.place.parent), _stem(file)


def _stem(file: Stored) -> Hashable:
    return _plain(file.place.stem)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents in file names otherwise


def _no_pictures(key: str, patterns: Sequence[str]) -> UserError:
    return UserError(f"{key}: there are no pictures ({', '.join(SUFFIXES)}) in {', '.join(patterns)}.")

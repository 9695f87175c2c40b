"""VQA v2's files of questions and annotations, zipped or not."""

import glob
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from runyard.base.errors import UserError, did_you_mean
from runyard.base.places import is_url
from runyard.base.text import blocks_of, decode
from runyard.data.files import find_files
from runyard.data.pictures.read import Stored, members
from runyard.recipes.vilbert.questions import Album, Question, missing_image

_SPLITS = {
    "balanced_real_train": "train2014",
    "balanced_real_val": "val2014",
    "balanced_real_test": "test2015",
}

T = TypeVar("T")


class Files(NamedTuple):
    questions: Stored
    annotations: Stored | None


class _Lists(msgspec.Struct):
    """Entries stay undecoded until their turn: all of them at once would take gigabytes."""

    questions: list[msgspec.Raw] | None = None
    annotations: list[msgspec.Raw] | None = None


class _Asked(msgspec.Struct, gc=False):
    question_id: int | str
    image_id: int | str
    question: str


class _Answer(msgspec.Struct, gc=False):
    answer: str


class _Annotation(msgspec.Struct, gc=False):
    question_id: int | str
    image_id: int | str
    answers: list[_Answer]
    multiple_choice_answer: str
    answer_type: str = "other"


def files_of_split(key: str, name: str, folders: Sequence[str]) -> Files:
    """A split's files, in one of these folders or one level down. The first may be a URL."""
    if (subset := _SPLITS.get(name)) is None:
        raise UserError(f"{key}: VQA v2 has no split {name}. {did_you_mean(name, _SPLITS)}")
    title = subset.rstrip("0123456789").title()
    questions = _find(key, folders, f"v2_OpenEnded_mscoco_{subset}_questions.json", f"v2_Questions_{title}")
    if title == "Test":
        return Files(questions, None)
    return Files(
        questions, _find(key, folders, f"v2_mscoco_{subset}_annotations.json", f"v2_Annotations_{title}")
    )


def files_beside(questions: Path) -> Files:
    """A file of questions, with the annotations whose name matches if they are there."""
    names = (
        questions.name.replace("OpenEnded_", "").replace("questions", "annotations"),
        questions.name.replace("Questions", "Annotations"),
    )
    found = [
        path for name in names if name != questions.name and (path := questions.with_name(name)).is_file()
    ]
    return Files(_inside(questions), _inside(found[0]) if found else None)


def read_questions(files: Files, album: Album, part: slice) -> list[Question]:
    """The questions in `part`, counted in the file's order. The whole of both files must match."""
    asked: dict[int | str, _Asked] = {}
    for entry in _entries(files.questions, "questions", _Asked):
        if asked.setdefault(entry.question_id, entry) is not entry:
            raise UserError(f"{files.questions} has question {entry.question_id} twice.")
    wanted = {}
    for entry in list(asked.values())[part]:
        try:
            wanted[entry.question_id] = Question(
                entry.question_id, entry.question, album.numbered(entry.image_id)
            )
        except KeyError as problem:
            raise missing_image(
                f"{files.questions}: question {entry.question_id}", entry.image_id, problem
            ) from None
    if files.annotations is None:
        return list(wanted.values())
    mismatch = f"{files.annotations} does not match {files.questions}:"
    for note in _entries(files.annotations, "annotations", _Annotation):
        if (own := asked.pop(note.question_id, None)) is None:
            raise UserError(
                f"{mismatch} it answers question {note.question_id}, which is not asked or is "
                "already answered."
            )
        if own.image_id != note.image_id:
            images = f"image {note.image_id} in the first and {own.image_id} in the second"
            raise UserError(f"{mismatch} question {own.question_id} is about {images}.")
        if not note.answers:
            raise UserError(f"{files.annotations}: question {note.question_id} has no answers.")
        if note.question_id in wanted:
            wanted[note.question_id] = msgspec.structs.replace(
                wanted[note.question_id],
                answers=tuple([sys.intern(given.answer) for given in note.answers]),
                commonest=sys.intern(note.multiple_choice_answer),
                answer_type=sys.intern(note.answer_type),
            )
    if asked:
        raise UserError(f"{mismatch} it does not answer question {next(iter(asked))}.")
    return list(wanted.values())


def _find(key: str, folders: Sequence[str], name: str, archive: str) -> Stored:
    archive += "_mscoco.zip"
    if is_url(folders[0]):
        return _inside(find_files(key, [f"{folders[0]}/{archive}"])[0], name)
    for pattern in (name, archive, f"*/{name}", f"*/{archive}"):
        for folder in folders:
            if found := sorted(glob.glob(pattern, root_dir=folder)):
                return _inside(Path(folder, found[0]), name)
    raise UserError(
        f"{key}: neither {archive} nor {name} is in {' or '.join(folders)}. "
        "Download it from https://visualqa.org/download.html and put it there."
    )


def _inside(path: Path, name: str | None = None) -> Stored:
    if path.suffix.lower() != ".zip":
        return Stored(path)
    found = [
        item for item in members(path) if item.place.suffix == ".json" and "test-dev" not in item.place.name
    ]
    if len(found := [item for item in found if name in (None, item.place.name)]) != 1:
        raise UserError(f"{path} should hold {name or 'one JSON file'}.")
    return found[0]


def _entries(stored: Stored, name: str, kind: type[T]) -> Iterator[T]:
    place = str(stored)
    try:
        if (entries := getattr(msgspec.json.decode(_content(stored), type=_Lists), name)) is None:
            raise UserError(f"{stored} has no list of '{name}'.")
        decoder = msgspec.json.Decoder(kind)
        for number, entry in enumerate(entries, start=1):
            try:
                yield decoder.decode(entry)
            except msgspec.DecodeError:
                place += f", entry {number:,},"
                raise
    except msgspec.DecodeError as error:
        raise UserError(f"{place} is not in the format of VQA's {name}: {error}.") from None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read {stored}: {getattr(error, 'strerror', None) or error}.") from None


def _content(stored: Stored) -> bytearray:
    """In pieces, since unzipping in one would hold the text twice."""
    content = bytearray()
    with stored.open() as file:
        for piece in decode(blocks_of(file), stored):
            content += piece.encode()
    return content

"""From a setting such as `data.train` to questions, whatever their format."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.data.files import find_files
from runyard.data.pictures.read import Stored
from runyard.data.splits import items_of_split, split_settings
from runyard.data.text import read_text
from runyard.recipes.vilbert import vqa_v2
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.questions import Album, Question, answered, missing_image, stored_in
from runyard.recipes.vilbert.shape_questions import ask_about_shapes, drawn_shapes

_SLICED = re.compile(r"(.+)\[(-?\d*):(-?\d*)(?::([1-9]\d*))?\]")
_JSON_LINES = re.compile(r".*\.(?:jsonl|ndjson)(?:\.gz)?", re.IGNORECASE)
_QUESTIONS = re.compile(r".*questions.*\.(?:json|zip)", re.IGNORECASE)
_VQA_OPENING = re.compile(r'\s*\{\s*"(?:info|questions|task_type|data_type|data_subtype|license)"')
_FORMATS = (
    "VQA v2's files, easy-VQA's questions.json, JSON Lines (.jsonl), or `runyard data shapes`' pictures"
)


class Reader:
    """Lists each folder of pictures once, however many splits use it."""

    def __init__(self, data: QuestionData) -> None:
        self._data = data
        self._images = data.patterns("images")
        self._albums: dict[tuple[str, ...], Album] = {}

    def read(self, split: str) -> list[Question]:
        key, data = f"data.{split}", self._data
        if not (places := data.patterns(split)):
            if data.shapes is None:
                raise UserError(f"{key} is not set. Add {key}=PATH, with {_FORMATS}.")
            places = [str(drawn_shapes(data.shapes))]
        settings = {**split_settings(data.patterns), key: places}
        own = set(items_of_split(key, settings, _unsliced_files, Stored.identity))
        questions = [question for place in places for question in self._read_place(key, place, own)]
        if not questions:
            raise UserError(f"{key}: {' and '.join(places)} leaves no questions.")
        return questions

    def _read_place(self, key: str, place: str, own: set[Stored]) -> list[Question]:
        """`own` are this split's files. A slice may be empty, as `[1000:]` is of a small set."""
        foreign = set(_unsliced_files(key, [place])) - own
        part, limit = slice(self._data.max_questions), self._data.max_questions
        if not os.path.exists(place) and (sliced := _SLICED.fullmatch(place)):
            place, part = sliced[1], slice(*(int(end) if end else None for end in sliced.groups()[1:]))
        folder, _, name = place.rpartition("/")
        if name.startswith("balanced_real_") and not os.path.exists(place) and "." not in name:
            folders = list(dict.fromkeys([folder or ".", *map(os.path.dirname, self._images)]))
            split = vqa_v2.files_of_split(key, name, folders)
            return vqa_v2.read_questions(split, self._album(Path(folder)), part)[:limit]
        listed = _files_at(key, place)
        files = [file for file in listed if Stored(file) not in foreign]
        if listed and not files:
            return []
        if len(files) == 1 and self._is_vqa(files[0]):  # the pictures outside the slice need not be there
            return vqa_v2.read_questions(vqa_v2.files_beside(files[0]), self._album(files[0].parent), part)[
                :limit
            ]
        questions = [question for file in files for question in self._read_file(file)]
        if not files:
            questions = ask_about_shapes([file for file in stored_in(key, [place]) if file not in foreign])
        if not questions:
            raise UserError(f"{key}: there are no questions in {place}. It takes {_FORMATS}.")
        return questions[part][:limit]

    def _is_vqa(self, file: Path) -> bool:
        if file.suffix.lower() == ".zip":
            return True
        opening = next(read_text(file, self._data.encoding, 4096), "")
        return not _JSON_LINES.fullmatch(file.name) and _VQA_OPENING.match(opening) is not None

    def _read_file(self, file: Path) -> list[Question]:
        album = self._album(file.parent)
        if self._is_vqa(file):
            return vqa_v2.read_questions(vqa_v2.files_beside(file), album, slice(None))
        rows = _rows("".join(read_text(file, self._data.encoding)), file)
        return [_question(number, row, place, album) for number, (place, row) in enumerate(rows)]

    def _album(self, beside: Path) -> Album:
        places = tuple(self._images or [str(beside)])
        return self._albums.setdefault(places, Album(places, has_features=bool(self._data.features)))


def _unsliced_files(key: str, places: Sequence[str]) -> Iterator[Stored]:
    """A slice, or the name of one of VQA v2's splits, is no path, and says itself what belongs to it."""
    for place in places:
        is_part = _SLICED.fullmatch(place) or os.path.basename(place).startswith("balanced_real_")
        if os.path.exists(place) or not is_part:
            yield from map(Stored, _files_at(key, place) or find_files(key, [place]))


def _files_at(key: str, place: str) -> list[Path]:
    """The files of questions. There are none in a folder or zip of captioned pictures."""
    if not os.path.isdir(place):
        files = find_files(key, [place])
        return [] if files[0].suffix.lower() == ".zip" and not _holds_questions(files[0].name) else files
    names = [name for name in sorted(os.listdir(place)) if _holds_questions(name)]
    names = [name for name in names if not name.lower().endswith(".zip")] or names
    if len(names) > 1:  # they may well be other splits
        raise UserError(f"{key}: {place} holds {names[0]} and {names[1]}. Name the files to read.")
    return [Path(place, name) for name in names]


def _holds_questions(name: str) -> bool:
    return not name.startswith(".") and bool(_QUESTIONS.fullmatch(name) or _JSON_LINES.fullmatch(name))


def _rows(text: str, file: Path) -> Iterator[tuple[str, Any]]:
    """Each line's value, or each item of a file that is one list, with where it is."""
    if re.match(r"\s*\[\s*[\[\]{]", text):
        yield from ((f"{file}, entry {at + 1:,},", row) for at, row in enumerate(_parse(text, file, 1)))
        return
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.strip().lstrip("\ufeff"):
            yield f"{file}:{number}", _parse(line, file, number)


def _parse(text: str, file: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{file}:{line}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}:{first_line}: not valid JSON ({error}).") from None


def _question(number: int, row: Any, place: str, album: Album) -> Question:
    if isinstance(row, list) and len(row) == 3:  # easy-VQA's
        row = dict(zip(("question", "answer", "image"), row, strict=True))
    if not isinstance(row, dict):
        raise UserError(
            f'{place} should be an object such as {{"image": ..., "question": ..., "answers": [...]}}.'
        )
    text, name = row.get("question"), row.get("image", row.get("image_id"))
    for field, is_fine in (
        ("question", isinstance(text, str) and text.strip()),
        ("image", type(name) in (int, str)),
    ):
        if not is_fine:
            raise UserError(f"{place} has no text in the field '{field}'. Its fields are: {', '.join(row)}.")
    assert text is not None and name is not None
    try:
        image = album.named(name) if isinstance(name, str) else album.numbered(name)
    except KeyError as problem:
        raise missing_image(place, name, problem) from None
    given = row.get("answers", row.get("answer"))
    answers = [
        _answer(item, place)
        for item in ([] if given is None else given if isinstance(given, list) else [given])
    ]
    try:
        "".join([text, *answers]).encode()
    except UnicodeEncodeError:
        raise UserError(f"{place} holds half of a character, whose other half is missing.") from None
    identity = row.get("question_id", row.get("id"))
    return answered(
        identity if isinstance(identity, int | str) else number,
        text,
        image,
        answers,
        str(row.get("answer_type") or ""),
    )


def _answer(value: Any, place: str) -> str:
    value = value.get("answer") if isinstance(value, dict) else value
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value}".removesuffix(".0")
    if not (isinstance(value, str) and value.strip()):
        raise UserError(f"{place} has an answer that is empty, or neither text nor a number.")
    return value.strip()

"""From a setting such as `data.train` to questions, whatever their format."""

import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError, did_you_mean
from runyard.data.files import find_files
from runyard.data.text import read_text
from runyard.recipes.vilbert import vqa_v2
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.questions import Album, Question, answered, missing_image, stored_in
from runyard.recipes.vilbert.shape_questions import ask_about_shapes, drawn_shapes

_SLICED = re.compile(r"(.+)\[(-?\d*):(-?\d*)(?::([1-9]\d*))?\]")
_JSON_LINES = re.compile(r".*\.(?:jsonl|ndjson)(?:\.gz)?", re.IGNORECASE)
_VQA_OPENING = re.compile(r'\s*\{\s*"(?:info|questions|task_type|data_type|data_subtype|license)"')
_FORMATS = (
    "VQA v2's files, easy-VQA's questions.json, JSON Lines (.jsonl), or `runyard data shapes`' pictures"
)


class Reader:
    """Lists each folder of pictures once, however many splits use it."""

    def __init__(self, data: QuestionData) -> None:
        self._data = data
        self._images = data.patterns("images")
        self._album = functools.cache(self._new_album)

    def read(self, split: str) -> list[Question]:
        key, data = f"data.{split}", self._data
        if not (places := data.patterns(split)):
            if data.shapes is None:
                raise UserError(f"{key} is not set. Add {key}=PATH, with {_FORMATS}.")
            places = [str(drawn_shapes(data.shapes))]
        questions = []
        for place in places:
            if not (found := self._read_place(key, place)[: data.max_questions]):
                raise UserError(f"{key}: there are no questions in {place}. It takes {_FORMATS}.")
            questions += found
        return questions

    def _read_place(self, key: str, place: str) -> list[Question]:
        part = slice(None)
        if not os.path.exists(place) and (sliced := _SLICED.fullmatch(place)):
            place, part = sliced[1], slice(*(int(end) if end else None for end in sliced.groups()[1:]))
        folder, _, name = place.rpartition("/")
        if name.startswith("balanced_real_") and not os.path.exists(place) and "." not in name:
            if name not in vqa_v2.SPLITS:
                raise UserError(f"{key}: VQA v2 has no split {name}. {did_you_mean(name, vqa_v2.SPLITS)}")
            folders = list(dict.fromkeys([folder or ".", *map(os.path.dirname, self._images)]))
            return self._read_vqa(vqa_v2.files_of_split(key, name, folders), part, Path(folder))
        if os.path.isdir(place):
            names = sorted(name for name in os.listdir(place) if not name.startswith("."))
            unpacked = [name for name in names if not name.lower().endswith(".zip")]
            wanted = _question_files(unpacked) or _question_files(names)
            if len(wanted) > 1:
                raise UserError(f"{key}: {place} holds {wanted[0]} and {wanted[1]}. Name the files to read.")
            files = [Path(place, name) for name in wanted]
        else:
            files = find_files(key, [place])
        if not files or (files[0].suffix == ".zip" and not _question_files([files[0].name])):
            return ask_about_shapes(stored_in(key, [place]))[part]
        if len(files) == 1 and self._is_vqa(files[0]):
            return self._read_vqa(vqa_v2.files_beside(files[0]), part, files[0].parent)
        return [question for file in files for question in self._read_file(file)][part]

    def _is_vqa(self, file: Path) -> bool:
        if file.suffix.lower() == ".zip":
            return True
        opening = next(read_text(file, self._data.encoding, 4096), "")
        return not _JSON_LINES.fullmatch(file.name) and _VQA_OPENING.match(opening) is not None

    def _read_vqa(self, files: vqa_v2.Files, part: slice, folder: Path) -> list[Question]:
        limit = self._data.max_questions
        if part == slice(None):  # the pictures of the rest need not be there
            part = slice(limit)
        return vqa_v2.read_questions(
            files, self._album(None if self._images or self._data.features else folder), part
        )

    def _read_file(self, file: Path) -> list[Question]:
        if self._is_vqa(file):
            return self._read_vqa(vqa_v2.files_beside(file), slice(None), file.parent)
        text, album = (
            "".join(read_text(file, self._data.encoding)),
            self._album(None if self._images else file.parent),
        )
        rows = enumerate(_rows(text, file))
        return [_question(number, row, place, album) for number, (place, row) in rows]

    def _new_album(self, beside: Path | None) -> Album:
        places = [str(beside)] if beside else self._images or ["."]
        return Album("data.images", places, has_features=bool(self._data.features))


def _question_files(names: list[str]) -> list[str]:
    return [name for name in names if vqa_v2.QUESTIONS_NAME.fullmatch(name) or _JSON_LINES.fullmatch(name)]


def _rows(text: str, file: Path) -> Iterator[tuple[str, Any]]:
    """Each line's value, or each item of a file that is one list, with where it is."""
    if text.lstrip().startswith("[") and not _JSON_LINES.fullmatch(file.name):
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
        identity if type(identity) in (int, str) else number,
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

"""The answers that a model chooses from: counted in the training data, or read from a file."""

import math
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.data.files import find_files
from runyard.data.text import read_text
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.questions import Question
from runyard.recipes.vilbert.scoring import meaning, soft_labels

_FILE = "answers.txt"
_MARKERS = ("@@PADDING@@", "@@UNKNOWN@@")  # AllenNLP's, which are never an answer
_MAX_BYTES = 64 * 2**20
_VQA_QUESTIONS, _VQA_MIN_COUNT = 658_111, 9


class Answers:
    def __init__(self, spellings: Iterable[str]) -> None:
        """Of several spellings with one meaning, the first is kept."""
        kept: dict[str, str] = {}
        for spelling in spellings:
            kept.setdefault(meaning(spelling), spelling)
        self.spellings = list(kept.values())
        self._columns = {key: column for column, key in enumerate(kept)}

    def __len__(self) -> int:
        return len(self.spellings)

    def labels(self, answers: Sequence[Sequence[str]]) -> NDArray[np.float32]:
        """(questions, answers): the soft label of each."""
        labels = np.zeros((len(answers), len(self)), np.float32)
        for row, given in zip(labels, answers, strict=True):
            for key, label in soft_labels(given).items():
                if (column := self._columns.get(key)) is not None:
                    row[column] = label
        return labels

    def has_any(self, answers: Iterable[str]) -> bool:
        return any(meaning(answer) in self._columns for answer in answers)


def choose_answers(data: QuestionData, questions: Sequence[Question]) -> Answers:
    if data.answers is not None:
        try:
            return _read(data.answers, data.encoding)
        except RunyardError as error:
            if not data.answers_optional:
                raise UserError(f"{error} data.answers=null takes the training data's answers.") from None
            notice(f"warning: {error} The answers are taken from the training data instead.")
    return _count(questions, data.min_answer_count)


def _count(questions: Sequence[Question], least: int | None) -> Answers:
    """Commonest first, each as it is most often written."""
    least = least or min(_VQA_MIN_COUNT, math.ceil(_VQA_MIN_COUNT * len(questions) / _VQA_QUESTIONS))
    written = Counter(question.commonest for question in questions)
    totals: Counter[str] = Counter()
    for spelling, times in written.items():
        totals[meaning(spelling)] += times
    kept = [spelling for spelling in written if totals[meaning(spelling)] >= least]
    if not kept:
        raise UserError(f"no answer occurs {least} times in data.train. Lower data.min_answer_count.")
    return Answers(sorted(kept, key=lambda text: (-totals[meaning(text)], -written[text], text)))


def _read(place: str, encoding: str) -> Answers:
    files = find_files("data.answers", [place])
    if not (named := files if len(files) == 1 else [file for file in files if file.name == _FILE]):
        raise UserError(f"data.answers: {place} holds no {_FILE}.")
    path = named[0]
    text = _unpacked(path, encoding) if tarfile.is_tarfile(path) else "".join(read_text(path, encoding))
    lines = (line.strip() for line in text.split("\n"))
    if not (answers := Answers(line for line in lines if line and line not in _MARKERS)):
        raise UserError(f"data.answers: {path} lists no answers.")
    return answers


def _unpacked(path: Path, encoding: str) -> str:
    try:
        with tarfile.open(path) as archive, tempfile.TemporaryDirectory() as folder:
            for member in archive:
                is_wanted = member.isfile() and Path(member.name).name == _FILE and member.size < _MAX_BYTES
                if is_wanted and (file := archive.extractfile(member)):
                    (copy := Path(folder, _FILE)).write_bytes(file.read())
                    return "".join(read_text(copy, encoding))
    except (tarfile.TarError, EOFError, OSError) as error:
        raise UserError(f"data.answers: {path} is cut off or damaged: {error}.") from None
    raise UserError(f"data.answers: {path} holds no {_FILE}.")

"""What is done to a split's questions between reading them and using them."""

import hashlib
import itertools
import random
from collections.abc import Sequence

import msgspec

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.holdout import held_places, share_of
from runyard.recipes.vilbert.answers import Answers
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.extraction import Gallery
from runyard.recipes.vilbert.questions import Question


def check_answers(split: str, questions: Sequence[Question], *, may_have_none: bool) -> None:
    bare = [question for question in questions if not question.answers]
    if len(bare) == len(questions) and not may_have_none:
        raise UserError(
            f"data.{split} has no answers: no annotations are beside its questions, or no field is named "
            "'answers'. To have a model answer them: runyard eval RUN data.test=PATH eval.results=FILE"
        )
    if 0 < len(bare) < len(questions):
        raise UserError(
            f"data.{split}: question {bare[0].id} ({bare[0].text}) has no answer, though others have."
        )


def hold_back(questions: Sequence[Question], data: QuestionData) -> tuple[list[Question], list[Question]]:
    """Holds back pictures with all of their questions, so that no picture is on both sides."""
    images = list(dict.fromkeys(question.image for question in questions))
    number = share_of(len(images), data.valid_fraction)
    places = held_places(len(images), number, data.valid_fraction, at_end=data.valid_from == "end")
    held = set(itertools.compress(images, places))
    return [each for each in questions if each.image not in held], [
        each for each in questions if each.image in held
    ]


def answerable(questions: list[Question], answers: Answers, data: QuestionData) -> list[Question]:
    """The questions to train on, with the answers to learn."""
    if not data.all_answers:
        questions = [msgspec.structs.replace(each, answers=(each.commonest,)) for each in questions]
    if not (kept := [each for each in questions if answers.has_any(each.answers)]):
        raise UserError(
            f"no question in data.train has one of the model's answers, such as '{answers.spellings[0]}'."
        )
    if not data.skip_unanswerable:
        return questions
    if skipped := len(questions) - len(kept):
        notice(
            f"data.train: skipping {skipped:,} of {len(questions):,} questions, which have none of the "
            f"model's {len(answers):,} answers."
        )
    return kept


def with_other_images(questions: Sequence[Question]) -> list[Question]:
    """Each picture's place is taken by another of the split's, the same one every time."""
    images = list(dict.fromkeys(question.image for question in questions))
    random.Random(0).shuffle(images)
    other = dict(zip(images, images[1:] + images[:1], strict=True))
    return [msgspec.structs.replace(question, image=other[question.image]) for question in questions]


def fingerprint(questions: Sequence[Question], gallery: Gallery) -> str:
    """Of the questions, answers and pictures themselves, wherever and however they are stored."""
    digest, encode = hashlib.sha256(), msgspec.json.Encoder().encode
    for question in questions:
        digest.update(encode((question.text, question.answers, gallery.digest(question.image))))
    return f"sha256:{digest.hexdigest()}"

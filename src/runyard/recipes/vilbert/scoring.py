"""When two answers are the same, and what an answer scores. The rules are the VQA challenge's."""

import functools
import re
from collections.abc import Sequence

FEWEST_VOTES = 4  # a question with fewer answers lists those that are accepted, not people's votes

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_DIGITS_AROUND_COMMA = re.compile(r"\d,\d")
_PERIOD = re.compile(r"\.(?!\d)")
_NUMBERS = "zero one two three four five six seven eight nine ten".split()
_CONTRACTIONS = (
    "ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't "
    "he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've "
    "mustn't must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't "
    "shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's "
    "something'd something'd've something'll that's there'd there'd've there're there's they'd they'd've "
    "they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's what've when's "
    "where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've "
    "wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've"
).split()
_WORDS = {
    **{
        word[:at] + word[at + 1 :]: word
        for word in _CONTRACTIONS
        for at in range(len(word))
        if word[at] == "'"
    },
    "somebody'd": "somebodyd",  # reversed in the official table too
    **{word: str(number) for number, word in enumerate(_NUMBERS)},
    "none": "0",
}


@functools.lru_cache(maxsize=2**18)
def normalize(answer: str) -> str:
    text = answer = _trim(answer)
    has_thousands = _DIGITS_AROUND_COMMA.search(answer) is not None
    for mark in _MARKS:
        if mark in answer:
            is_deleted = has_thousands or f"{mark} " in answer or f" {mark}" in answer
            text = text.replace(mark, "" if is_deleted else " ")
    words = _PERIOD.sub("", text).lower().split()
    return " ".join(_WORDS.get(word, word) for word in words if word not in ("a", "an", "the"))


def meaning(answer: str) -> str:
    """Equal for answers that count as one. Normalizing would leave nothing of the letter A, or of `+`."""
    return normalize(answer) or answer.strip().lower()


def soft_labels(answers: Sequence[str]) -> dict[str, float]:
    """By meaning: a third for each person who gave it, up to 1. This is also AllenNLP's `vqa_score`."""
    meanings = [meaning(answer) for answer in answers]
    if len(answers) < FEWEST_VOTES:
        return dict.fromkeys(meanings, 1.0)
    return {given: min(1.0, meanings.count(given) / 3) for given in meanings}


def accuracy(prediction: str, answers: Sequence[str]) -> float:
    """From 0 to 1: min(1, matches / 3), averaged over the ways to leave one person out."""
    if len(answers) < FEWEST_VOTES:
        return float(meaning(prediction) in map(meaning, answers))
    given, prediction = [_trim(answer) for answer in answers], _trim(prediction)
    if len(set(given)) > 1:  # the official script compares a unanimous answer letter by letter
        given, prediction = [normalize(answer) for answer in given], normalize(prediction)
    matches = given.count(prediction)
    return sum(min(1.0, (matches - (left_out == prediction)) / 3) for left_out in given) / len(given)


def answer_type(answer: str) -> str:
    """VQA's three kinds, for data that does not name them."""
    word = meaning(answer)
    return "yes/no" if word in ("yes", "no") else "number" if word.isdecimal() else "other"


def _trim(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()

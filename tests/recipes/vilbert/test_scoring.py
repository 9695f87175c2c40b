"""Answers' normal form, soft labels, the official accuracy, the loss and F1, against published values."""

import itertools
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runyard.recipes.vilbert import metrics, scoring
from runyard.recipes.vilbert.answers import Answers
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.model import measure
from runyard.recipes.vilbert.reading import Reader

NET = ["net"] * 6 + ["netting", "mesh", "pitcher", "orange"]


@pytest.mark.parametrize(
    ("answer", "normal"),
    {
        "Two": "2",
        "The dog.": "dog",
        "none": "0",
        "dont": "don't",
        "a": "",
        "5.": "5",
        "1,000": "1000",
        "3.5": "3.5",
        "10:30": "10:30",
        "t-shirt": "t shirt",
        "red, white": "red white",
        "1,000 t-shirts": "1000 tshirts",
    }.items(),
)
def test_normal_forms(answer, normal):
    assert scoring.normalize(answer) == normal


def test_the_contractions_are_the_official_tables(shared):
    official = json.loads((shared / "data/vqa-v2-text/contractions.json").read_text())
    reachable = {word: full for word, full in official.items() if word == word.lower() and word != full}
    assert {word: full for word, full in scoring._WORDS.items() if not full.isdigit()} == reachable
    assert scoring.normalize("Im Ive") == "im ive"


@pytest.mark.parametrize(
    ("people", "official", "allennlp"), [(0, 0, 0), (1, 0.3, 1 / 3), (2, 0.6, 2 / 3), (3, 0.9, 1), (4, 1, 1)]
)
def test_scores_by_how_many_people_agree(people, official, allennlp):
    answers = ["cat"] * people + ["dog"] * (10 - people)
    assert scoring.accuracy("cat", answers) == pytest.approx(official)
    assert scoring.soft_labels(answers).get("cat", 0) == pytest.approx(allennlp)


@given(st.lists(st.sampled_from(["cat", "dog", "cow"]), min_size=10, max_size=10))
def test_accuracy_is_the_mean_over_every_nine_people(answers):
    subsets = [min(1, nine.count("cat") / 3) for nine in itertools.combinations(answers, 9)]
    assert scoring.accuracy("cat", answers) == pytest.approx(sum(subsets) / 10)


def test_only_answers_that_differ_are_normalized():
    assert scoring.accuracy("two", ["2"] * 10) == 0
    assert scoring.accuracy("two", ["2"] * 9 + ["3"]) == 1


def test_a_few_answers_are_each_right():
    assert [scoring.accuracy(word, ["Two"]) for word in ("2", "3")] == [1, 0]
    assert [scoring.accuracy(word, ["A"]) for word in ("a", "the")] == [1, 0]
    assert scoring.accuracy("red", ["crimson", "red"]) == 1
    assert scoring.soft_labels(["crimson", "red"]) == {"crimson": 1, "red": 1}


def test_soft_labels():
    labels = Answers(["net", "netting", "mesh", "pitcher", "orange", "ball"]).labels([NET, ["unheard of"]])
    assert labels[0] == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3, 1 / 3, 0])
    assert not labels[1].any()
    assert scoring.accuracy("mesh", NET) == pytest.approx(0.3)


def test_the_loss_is_summed_over_answers_and_f1_counts_logits_from_a_half():
    found = measure(torch.tensor([[2.0, 0, -1]]), torch.tensor([[1, 1 / 3, 0]]))
    values = {name: value.item() for name, value in found.items()}
    assert (values["loss"], values["vqa_score"]) == pytest.approx((1.133337, 1))
    assert metrics.f1(values) == pytest.approx({"precision": 1, "recall": 0.5, "fscore": 2 / 3})
    flat = measure(torch.zeros(1, 3000), torch.zeros(1, 3000))
    assert flat["loss"].item() == pytest.approx(3000 * math.log(2), rel=1e-6)
    assert measure(torch.tensor([[0.4, 0.6]]), torch.zeros(1, 2))["false_positives"].item() == 1


@pytest.mark.parametrize(
    ("folder", "always_yes", "commonest"),
    [("val", [22.37, 0.06, 0.83, 64.10], 96.74), ("train", [21.08, 0.22, 1.06, 62.73], 96.61)],
)
def test_baselines_on_real_annotations(shared, folder, always_yes, commonest):
    data = QuestionData(
        valid=str(shared / "data/vqa-v2-text" / folder), features="so that no picture is needed"
    )
    questions = Reader(data).read("valid")

    def scored(answer_to):
        unused = dict.fromkeys(("loss", "vqa_score", *metrics.COUNTS), 0)
        rows = [
            {**unused, "accuracy": scoring.accuracy(answer_to(each), each.answers), "type": each.answer_type}
            for each in questions
        ]
        return {
            name: round(value, 2) for name, value in metrics.summarize(rows).items() if "accuracy" in name
        }

    names = ["accuracy", "accuracy_number", "accuracy_other", "accuracy_yes_no"]
    assert scored(lambda _: "yes") == dict(zip(names, always_yes, strict=True))
    assert scored(lambda question: question.commonest)["accuracy"] == commonest

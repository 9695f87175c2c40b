"""Which samples are held back when there is no `data.valid`."""

import dataclasses
import json

import msgspec
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from runyard import Recipe
from runyard.base.errors import UserError
from runyard.data.samples import divide
from runyard.launch.job.pins import PinnedRuns
from runyard.recipes.gpt2.config import GPT2Config
from runyard.recipes.gpt2.recipe import GPT2Recipe
from runyard.spec.job import Job
from runyard.store.pins import Pins
from runyard.store.records import Request, RunRecord
from runyard.train.config import RecipeConfig

SERIES = np.random.default_rng(0).normal(size=(1000, 3)).cumsum(0)
TEXT = "".join(np.random.default_rng(0).choice(list("abc "), 1000))


@dataclasses.dataclass
class Window:
    values: object
    target: object


class Lazy:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def split(samples, **data):
    class Given(Recipe):
        def read(self, files):
            return samples

    (recipe := Given(RecipeConfig(data={"train": __file__, **data}))).prepare()
    return recipe.samples["train"], recipe.samples["valid"]


@pytest.mark.parametrize("kind", [list, np.array, Lazy])
@pytest.mark.parametrize("label", [lambda row: row // 100, lambda row: row // 3, lambda row: row % 10])
def test_every_class_is_trained_on_whatever_the_order(kind, label):
    rows = [(row, label(row)) for row in range(999)]
    train, valid = split(kind(rows))
    assert {sample[1] for sample in train} == {sample[1] for sample in rows}
    assert len(valid) == 100 and len({sample[1] for sample in valid}) > 8
    assert sorted(map(tuple, [*train, *valid])) == rows
    assert kind is Lazy or type(train) is type(kind(rows))


@pytest.mark.parametrize("fraction", [0.1, 0.07, 0.9])
def test_adding_samples_leaves_the_earlier_ones_on_their_sides(fraction):
    rows = [(row, row % 7) for row in range(1234)]
    before, after = (split(rows[:size], valid_fraction=fraction)[1] for size in (1000, 1234))
    assert before == [row for row in after if row[0] < 1000]


def test_sorted_samples_that_are_padded_alike_are_not_taken_for_windows():
    pictures = np.pad(np.random.default_rng(0).integers(2, size=(500, 4, 4)), ((0, 0), (3, 3), (3, 3)))
    train, _ = split([(picture, row // 50) for row, picture in enumerate(pictures)])
    assert {label for _, label in train} == set(range(10))


@pytest.mark.parametrize(
    "samples",
    [
        sliding_window_view(SERIES, 30, axis=0),
        [(SERIES[at : at + 20], SERIES[at + 20, 0]) for at in range(0, 900, 15)],
        [{"context": TEXT[at : at + 8], "next": TEXT[at + 8]} for at in range(900)],
        [Window(list(TEXT[at : at + 3].encode()), ord(TEXT[at + 3])) for at in range(900)],
        TEXT,
        list(TEXT.encode()),
    ],
    ids=["view", "strided", "texts", "objects", "a text", "tokens"],
)
def test_overlapping_windows_and_streams_are_validated_on_their_end(samples):
    train, valid = split(samples)
    assert len(valid) == -(-len(samples) // 10)
    assert repr(valid) == repr(samples[len(train) :])


@pytest.mark.parametrize(
    "samples", [range(0, 900, 3), [(SERIES[at : at + 20], f"class {at // 90}") for at in range(900)]]
)
def test_where_either_choice_may_be_wrong_the_user_is_asked(samples):
    with pytest.raises(UserError, match=r"data\.valid_from=end, or spread"):
        split(samples)
    assert repr(split(samples, valid_from="end")[1]) == repr(samples[len(samples) * 9 // 10 :])
    assert repr(split(samples, valid_from="spread")[0][-1]) in map(repr, samples[-2:])


def test_gpt2_trains_on_every_subject_of_sorted_documents(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    texts = [letter * 2001 for letter in "abcdefghijkl"]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    found = {}
    for choice in ("auto", "end"):
        data = {"train": str(file), "tokenizer": "bytes", "valid_from": choice}
        (recipe := GPT2Recipe(GPT2Config(data=data, model={"context": 8}))).prepare()
        found[choice] = [bytes(recipe.windows[name].tokens[:].tolist()) for name in ("train", "valid")]
    (train, valid), (start, end) = found.values()
    assert b"l" not in start and min(train.count(text[0].encode()) for text in texts) > 1700
    assert len(valid) == len(end) and sorted(train + valid) == sorted(start + end)


@pytest.mark.parametrize(
    ("data", "expected"), [({}, "end"), ({"valid": "a"}, "auto"), ({"max_held_back_images": 500}, "auto")]
)
def test_a_run_from_before_the_setting_keeps_its_split_and_so_do_trials_added_to_its_sweep(data, expected):
    job = Job(name="a", directory="/", recipe="own:Own", config={"data": {"valid_fraction": 0.1, **data}})
    stored = {"id": 1, "created": 0, "submitted": 0, "launcher": "", "job": msgspec.to_builtins(job)}
    record, request = (msgspec.convert(stored, kind) for kind in (RunRecord, Request))
    added, _ = PinnedRuns([(record, Pins())]).hold(job.but(config={"data": {"valid_from": "auto"}}), {})
    assert {each.config["data"]["valid_from"] for each in (record.job, request.job, added)} == {expected}


def test_characters_words_and_a_column_of_numbers_are_streams():
    text = "the cat sat on the mat , and then the dog sat on the cat . " * 40
    for whole in (list(text), text.split(), np.sin(np.arange(500.0))[:, None]):
        assert np.array_equal(divide(whole, 0.1, "auto")[1], whole[len(whole) * 9 // 10 :])
    names = [f"name{number:03}" for number in range(500)]
    assert divide(names, 0.1, "auto")[1][0] < names[100]


def test_rows_that_may_be_a_time_series_are_not_torn_apart():
    noise = np.random.default_rng(0).normal(size=(2000, 3))
    with pytest.raises(UserError, match="time series"):
        divide(noise.cumsum(0), 0.1, "auto")
    assert not np.array_equal(divide(noise, 0.1, "auto")[1], noise[1800:])

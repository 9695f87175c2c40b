import json
import random

import pytest
import torch
from train.training import InProcess, changed, ending, untimed

from runyard.base.errors import UserError
from runyard.recipes import recipe_class
from runyard.recipes.classifier import table
from runyard.recipes.classifier.config import ClassifierData
from runyard.recipes.classifier.recipe import Labelling
from runyard.store import checkpoints
from runyard.train.engine.trainer import initial_model
from runyard.train.setup import open_recipe
from runyard.train.weights.source import Source

RECIPE = recipe_class("classifier")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *map(str, range(30))]
ROWS = [
    f"{word} {number},{label}" for number in range(30) for word, label in [("good", "up"), ("bad", "down")]
]


@pytest.fixture
def read(tmp_path):
    def examples(text, name="rows.csv", known=None):
        (tmp_path / name).write_bytes(text.encode())
        return table.read_examples([tmp_path / name], ClassifierData(), known)

    return examples


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    import transformers

    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=8, initializer_range=0.2, **sizes
    )
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}).save_pretrained(tmp_path / "bert")

    def make(rows=ROWS, changes=None):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.csv").write_text(
            "\n".join(["text,label", *rows])
        )
        train = {"init_from": str(tmp_path / "bert"), "steps": 60, "batch_size": 8, "precision": "fp32"}
        config = {"train": train, "data": {"train": str(path)}, "optim": {"lr": 0.01}}
        return InProcess(tmp_path / "runs", RECIPE, changed(config, changes or {}))

    return make


@pytest.mark.slow
def test_it_learns_resumes_exactly_in_any_order_of_rows_and_exports_a_pipeline(new_run, tmp_path):
    import transformers

    rows = [*ROWS, "good " * 20 + ",up"]
    run = new_run(rows).train()
    assert (untimed(run.run)[-1]["valid/accuracy"], untimed(run.run)[-1]["valid/f1"]) == (1, 1)
    assert ending(new_run(rows[::-1]).train(stop_at=7).train({"train.data_workers": 1}).run) == ending(
        run.run
    )

    checkpoint = checkpoints.choose(run.run, "last")
    recipe = open_recipe(RECIPE, run.config, checkpoint, continued=False)
    recipe.export(Source.of(checkpoint), tmp_path / "out")
    texts = ("bad 3", "good " * 20)
    theirs = transformers.pipeline("text-classification", tmp_path / "out")(list(texts), truncation=True)
    ours = recipe.sample(initial_model(recipe).eval(), Labelling(prompt=texts))
    assert ours == [f"{each['label']}\t{each['score']:.3f}" for each in theirs]
    assert [each["label"] for each in theirs] == ["down", "up"]

    again = {"train.init_from": str(tmp_path / "out"), "train.steps": 0}
    assert untimed(new_run(rows, again).train().run)[-1]["valid/loss"] == untimed(run.run)[-1]["valid/loss"]
    renamed = [row.replace("up", "yes") for row in ROWS]  # so the head must be a new one
    assert untimed(new_run(renamed, again).train().run)[-1]["valid/loss"] > 0.5


def test_f1_is_the_mean_over_classes():
    rows = [
        {"loss": 1, "label": label, "guess": guess}
        for label, guess in [(0, 0), (0, 0), (0, 1), (1, 1), (2, 0)]
    ]
    found = RECIPE.summarize(None, rows)
    assert found == pytest.approx({"loss": 1, "accuracy": 3 / 5, "f1": (2 / 3 + 2 / 3 + 0) / 3})


def test_each_class_is_held_back_whatever_the_order_and_no_text_is_on_both_sides(read):
    rows = sorted([*ROWS, *ROWS[:9], "good 1,down"], key=lambda row: row.endswith("up"))
    train, valid = table.split(read("\n".join(["text,label", *rows])), 0.1)
    random.Random(0).shuffle(rows)
    assert table.split(read("\n".join(["text,label", *rows])), 0.1) == (train, valid)
    assert {each.label for each in valid} == {"up", "down"}
    assert not {each.texts for each in train} & {each.texts for each in valid}


def test_the_text_total_is_an_example_if_its_class_has_others(read):
    assert table.Example(("Total",), "up") in read("text,label\na,up\nb,down\nTotal,up\n")


def test_numbers_and_flags_are_the_same_classes_in_every_format(read):
    rows = [{"text": "a", "label": 10}, {"text": "b", "label": 2}, {"text": "c", "label": True}]
    examples = read(json.dumps(rows), "rows.json")
    assert read("\ufeffLabel;Text\r\n10.0;a\r\n 2 ;b\r\nTRUE;c\r\n;\r\n") == examples
    assert table.classes_of([each for each in examples if each.label != "true"], "label") == ["2", "10"]


@pytest.mark.parametrize(
    ("row", "known", "message"),
    [
        ("b,", None, "'label' is empty"),
        (" ,up", None, "'text' is empty"),
        ("b,Up", None, "'Up' is elsewhere spelt 'up'"),
        ("Total,120", None, "a spreadsheet's total, and would make '120' a class"),
        ("b,dwon", ["up", "down"], "no class 'dwon'. Did you mean 'down'"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(read, row, known, message):
    with pytest.raises(UserError, match=f"rows.csv:3: .*{message}"):
        read(f"text,label\na,up\n{row}\n", known=known)


@pytest.mark.slow
def test_a_data_worker_changes_nothing(new_run, capsys):
    alone, helped = (
        new_run(ROWS, {"train.steps": 3, "train.data_workers": count}).train() for count in (0, 1)
    )
    assert ending(helped.run) == ending(alone.run)
    assert "Training goes on without" not in capsys.readouterr().err

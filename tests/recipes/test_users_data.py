"""Data as people keep it, through each recipe's own reading."""

import json

import numpy as np
import pytest
from PIL import Image
from recipes.optimus.tiny_vae import sentences, tiny_config

from runyard import Recipe
from runyard.base.errors import UserError
from runyard.data.formats import open_tokens
from runyard.data.splits import files_of_split
from runyard.recipes.common.picture_config import ImageData
from runyard.recipes.common.picture_splits import read_splits
from runyard.recipes.gpt2.config import GPT2Config
from runyard.recipes.gpt2.recipe import GPT2Recipe
from runyard.recipes.optimus.config import SentenceData
from runyard.recipes.optimus.lines import read_lines
from runyard.recipes.optimus.recipe import OptimusRecipe
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.preparation import Preparation
from runyard.recipes.umt.texts import SPECIAL_TOKENS
from runyard.recipes.umt.vector_files import read_vectors
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.precomputed import read_single
from runyard.recipes.vilbert.reading import Reader
from runyard.train.config import SPLITS, RecipeConfig
from runyard.train.setup import open_recipe


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for split in SPLITS:
        (folder / f"{split}.txt").write_text(f"{split} " * 20)
    return {"train": str(folder), "valid": f"{folder}/valid.txt", "test": f"{folder}/te*"}


def test_gpt2_does_not_train_on_validation_or_test_files_in_its_folder(data, capsys):
    recipe = GPT2Recipe(GPT2Config(data={**data, "tokenizer": "bytes"}, model={"context": 4}))
    recipe.prepare()
    for split in SPLITS:
        assert bytes(recipe.windows[split].tokens.tolist()).decode() == f"{split} " * 20
    assert f"data.train leaves out {data['valid']}, which data.valid names" in capsys.readouterr().err


def test_an_own_recipe_does_not_either(data):
    class Names(Recipe):
        def read(self, files):
            return [file.stem for file in files]

    (recipe := Names(RecipeConfig(data=data))).prepare()
    assert recipe.samples == {split: [split] for split in SPLITS}


def test_a_shared_file_goes_to_the_narrower_setting_under_any_name(tmp_path, data, capsys):
    (tmp_path / "link").symlink_to(tmp_path / "data/train.txt")
    settings = {"data.train": [str(tmp_path / "link")], "data.valid": [data["train"]]}
    assert [file.stem for file in files_of_split("data.valid", settings)] == ["test", "valid"]
    assert len(files_of_split("data.train", dict.fromkeys(settings, (data["train"],)))) == 3
    assert "scored on its training data" in capsys.readouterr().err


def test_pictures_for_validation_are_not_trained_on(tmp_path):
    for name in ("all/a", "all/held/b"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text(name)
    data = ImageData(train=f"{tmp_path}/all", valid=f"{tmp_path}/all/held")
    splits = read_splits(data, ["train", "valid"], captioned=True).splits
    assert (splits["train"].captions, splits["valid"].captions) == ([["all/a"]], [["all/held/b"]])


def test_questions_for_validation_are_not_trained_on(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    for split in SPLITS:
        row = {"question": split, "image": "a.png", "answers": ["yes"]}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(row))
    reader = Reader(QuestionData(train=f"{tmp_path}/*.jsonl", valid=f"{tmp_path}/valid.jsonl"))
    assert [question.text for question in reader.read("train")] == ["test", "train"]


def test_sentences_for_validating_a_translation_are_not_trained_on(tmp_path):
    for language in ("en", "fr"):
        for split in ("train", "valid"):
            (tmp_path / f"{split}.{language}").write_text(f"{split} {language}\n" * 5)
    data = {"langs": ["en", "fr"], "train": f"{tmp_path}/*.XX", "valid": f"{tmp_path}/valid.XX"}
    config = UMTConfig(data=data)
    texts = Preparation(config, None).training_texts()
    assert [[file.name for file in text.corpus.files] for text in texts] == [["train.en"], ["train.fr"]]


def test_optimus_takes_a_sentence_from_each_row_of_a_table(tmp_path):
    (tmp_path / "a.csv").write_text('id,sentence\n1,"Well, yes"\n')
    assert list(read_lines([tmp_path / "a.csv"], SentenceData(field="sentence"))) == ["Well, yes"]


def test_optimus_records_json_lines_as_other_data_than_the_same_bytes_as_text(tmp_path):
    rows = "".join(json.dumps({"text": line}) + "\n" for line in sentences().splitlines())

    def recorded(name):
        (tmp_path / name).write_text(rows)
        config = tiny_config(tmp_path, {"data.train": str(tmp_path / name)})
        return open_recipe(OptimusRecipe, config, None).prepare()

    assert recorded("a.txt") == recorded("b.txt") != recorded("a.jsonl")


@pytest.mark.parametrize("scale", [1, 100])
def test_boxes_as_x_y_width_height_are_refused(tmp_path, scale):
    boxes = np.array([[0, 0, 1, 1], [0.6, 0.1, 0.3, 0.5]]) * scale
    np.savez(tmp_path / "1.npz", features=np.ones((2, 8)), boxes=boxes, image_w=100, image_h=100)
    with pytest.raises(UserError, match=r"box 2 ends before it begins.*x, y, width, height"):
        read_single(tmp_path / "1.npz", 10)


def test_boxes_with_y_before_x_are_refused_and_a_slight_overhang_is_clipped(tmp_path):
    def read(box):
        np.savez(tmp_path / "1.npz", features=np.ones((1, 8)), boxes=[box], image_w=640, image_h=480)
        return read_single(tmp_path / "1.npz", 10)

    assert read([0, 0, 650, 485])[0, :4].tolist() == [0, 0, 1, 1]
    with pytest.raises(UserError, match="box 1 ends far outside the picture"):
        read([0, 0, 479, 639])


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.tok16", "uint32"), ("a.tok16", "int64"), ("a.tok32", "int64")]
)
def test_ids_that_are_wider_than_the_files_name_says_are_refused(tmp_path, name, dtype):
    np.arange(1, 900, dtype=dtype).tofile(tmp_path / name)
    for given in (None, dtype):
        with pytest.raises(UserError, match=f"seems to hold {dtype} ids.* Name it .bin"):
            open_tokens(tmp_path / name, given)


@pytest.mark.parametrize("word", ["\t", " ", "a\tb", ". . ."])
def test_a_vec_file_may_have_a_word_that_is_or_holds_a_tab_or_a_space(tmp_path, word):
    (tmp_path / "a.vec").write_text(f"3 2\na 1 2 \n{word} 3 4 \nb 5 6 \n")
    assert read_vectors(tmp_path / "a.vec", [*SPECIAL_TOKENS, "a", "b"], 2)[-2:].tolist() == [[1, 2], [5, 6]]

"""Pairing pictures with captions, and what is said about the rest."""

import json
import shutil

import numpy as np
import pytest

from runyard.base.errors import UserError
from runyard.data.pictures import sets
from runyard.data.pictures.captions import find_captioned
from runyard.data.pictures.read import png_bytes
from runyard.data.pictures.shapes import scene_at
from runyard.recipes.common.picture_config import ImageData
from runyard.recipes.common.picture_splits import read_splits


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "data"


def write(folder, files):
    """None stands for a picture."""
    for index, (name, content) in enumerate(files.items()):
        content = png_bytes(scene_at(index).draw()) if content is None else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def pairs(*places, key="data.train", **options):
    found = find_captioned(key, list(map(str, places)), **options)
    named = {"/".join(picture.place.parts[-2:]): own for picture, own in found.captions.items()}
    return named, "\n".join(found.warnings)


def coco(captions):
    images = [{"id": index, "file_name": name, "width": 9} for index, name in enumerate(captions)]
    lines = [
        {"image_id": index, "caption": line} for index, own in enumerate(captions.values()) for line in own
    ]
    return json.dumps({"info": {}, "images": images, "annotations": lines})


@pytest.mark.parametrize("zipped", [False, True])
def test_files_pair_by_stem_and_the_rest_is_reported(folder, zipped):
    write(
        folder, dict.fromkeys(["x/1.png", "y/1.PNG", "x/v1.2.jpg", "x/far.png", "x/bare.png", "x/mute.png"])
    )
    write(folder, dict.fromkeys(["x/two.png", "x/two.jpg", "x/dup.png", "y/dup.png", "x/caf\u00e9.png"]))
    texts = {
        "x/1.txt": " one \r\n\r\nuno\t 1\r",
        "y/1.TXT": "other",
        "x/v1.2.txt": "dots",
        "z/far.txt": "far",
    }
    texts |= {
        "x/mute.txt": "",
        "x/lone.txt": "?",
        "x/two.txt": "?",
        "z/dup.txt": "?",
        "x/cafe\u0301.txt": "nfd",
    }
    write(folder, texts)
    found, warnings = pairs(shutil.make_archive(folder.with_name("all"), "zip", folder) if zipped else folder)
    assert found == {
        "x/1.png": ["one", "uno 1"],
        "y/1.PNG": ["other"],
        "x/v1.2.jpg": ["dots"],
        "x/far.png": ["far"],
        "x/caf\u00e9.png": ["nfd"],
    }
    reports = [
        [line.rpartition("/")[2] for line in part.splitlines()] for part in warnings.split("data.train ")
    ]
    assert reports[1] == ["leaves out pictures without a caption (2):", "bare.png", "mute.png"]
    assert reports[2] == ["leaves out captions without a picture (1):", "lone.txt"]
    assert "clash" in reports[3][0]
    assert sorted(reports[3][1:]) == ["dup.png", "dup.png", "dup.txt", "two.jpg", "two.png", "two.txt"]


def test_encodings(folder):
    write(folder, {"a.png": None, "b.png": None, "a.txt": "né".encode("utf-16"), "b.txt": "\ufeffné"})
    assert list(pairs(folder)[0].values()) == [["né"], ["né"]]
    write(folder, {"b.txt": "fine\nné".encode("cp1252")})
    with pytest.raises(UserError, match=r"b.txt:2: byte 0xe9 is not UTF-8. Name its encoding"):
        pairs(folder)
    assert list(pairs(folder, encoding="cp1252")[0].values()) == [["né"], ["fine", "né"]]


def test_a_coco_folder_gives_each_split_its_own_pictures(folder):
    write(folder, dict.fromkeys(["train2017/1.jpg", "train2017/2.jpg", "val2017/3.jpg"]))
    shutil.make_archive(folder / "train2017", "zip", folder, "train2017")  # left over from the download
    write(
        folder / "annotations",
        {
            "captions_train2017.json": coco({"1.jpg": ["a", "b\n"], "2.jpg": ["c"], "9.jpg": ["gone"]}),
            "captions_val2017.json": coco({"3.jpg": ["d"]}),
            "instances_train2017.json": "{}",
        },
    )
    found, warnings = pairs(folder)
    assert found == {"train2017/1.jpg": ["a", "b"], "train2017/2.jpg": ["c"]}
    assert warnings.startswith("data.train leaves out captions without a picture (1):\n  9.jpg in ")
    valid, table = ({"val2017/3.jpg": ["d"]}, ""), folder / "annotations/captions_val2017.json"
    assert pairs(folder, key="data.valid") == pairs(table) == pairs(table, folder / "val2017") == valid
    write(folder, {"train2017_captions/1.txt": "as the original's script writes it"})
    assert pairs(folder)[0]["train2017/1.jpg"] == ["as the original's script writes it"]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"a.txt": "words"}, "there are no pictures"),
        ({"a.png": None}, "has a caption. Give a.png one in a.txt"),
        ({"a.png": None, "a.jpg": None, "a.txt": "?"}, r"a.jpg \(its name clashes\)"),
        ({"a.png": None, "captions.json": '{"images": []}'}, "missing required field `annotations`"),
        ({"a.png": None, "captions.json": '{"images": ['}, "captions.json is not in the form of COCO's"),
        ({"a.png": "junk", "a.txt": "?"}, "no picture can be read"),
    ],
)
def test_what_is_refused(folder, files, problem):
    write(folder, files)
    with pytest.raises(UserError, match=problem):
        read_splits(ImageData(train=str(folder), skip_bad_images=True), ["train"], captioned=True)


def test_pictures_are_checked_and_decoded_once_wherever_they_move(folder, monkeypatch):
    write(folder, {f"{number:02d}.png": None for number in range(30)})

    def pixels(place):
        splits = read_splits(ImageData(train=str(place)), ["train"], captioned=False).splits
        return [splits[name].pixels(32) for name in ("train", "valid")]

    train, valid = pixels(folder)
    scenes = [scene_at(index).draw().tobytes() for index in range(30)]
    assert (len(train), len(valid)) == (27, 3)
    assert sorted(picture.tobytes() for picture in (*train, *valid)) == sorted(scenes)
    moved = folder.rename(folder.with_name("moved"))
    with monkeypatch.context() as patch:
        patch.setattr(sets, "load_image", None)
        patch.setattr(sets, "load_square", None)
        assert (pixels(moved)[0] == train).all()
    write(moved, {"00.png": png_bytes(np.zeros((32, 32, 3), np.uint8))})
    assert sum(not picture.any() for part in pixels(moved) for picture in part) == 1


def test_a_picture_that_changes_meanwhile_is_not_cached_under_its_old_digest(folder):
    write(folder, {"a.png": None})
    images = read_splits(ImageData(train=str(folder)), ["train"], captioned=False).splits["train"]
    write(folder, {"a.png": png_bytes(scene_at(5).draw())})
    with pytest.raises(UserError, match="changed while it was being read"):
        images.pixels(32)

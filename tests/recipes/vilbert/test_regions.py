"""The cache of regions, regions from elsewhere, and those from pretrained networks."""

import base64
import os

import numpy as np
import pytest
import torch
from PIL import Image
from recipes.vilbert.toy import json_lines, paint, prepared, write_lines

from runyard.base.errors import UserError
from runyard.data.pictures.read import Stored
from runyard.recipes.vilbert import extraction, regions, vision
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.extraction import Gallery, open_extractor

PATCHES = QuestionData(regions="patches", image_size=32)
FEATURES = np.arange(15, dtype=np.float32).reshape(3, 5)
BOXES = np.array([[0, 0, 200, 100], [50, 25, 100, 50], [100, 50, 200, 100]], np.float32)
EXPECTED = np.hstack([BOXES / [200, 100, 200, 100], FEATURES])


@pytest.fixture
def pictures(tmp_path):
    for number in range(6):
        paint(tmp_path / f"{number}.png", number)
    return [Stored(tmp_path / f"{number}.png") for number in range(6)]


@pytest.fixture
def computed(monkeypatch):
    """The names of the pictures that were cut into patches. One named in `stop_at` ends the process."""
    names, patches = type("Names", (list,), {"stop_at": None})(), extraction.patches

    def counting(image, **sizes):
        if image.path.name == names.stop_at:
            raise SystemExit
        names.append(image.path.name)
        return patches(image, **sizes)

    monkeypatch.setattr(extraction, "patches", counting)
    return names


def test_a_patch_holds_the_pixels_of_its_box(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    rows = open_extractor(PATCHES, "cpu")(Stored(tmp_path / "a.png"))
    assert rows[1, :4].tolist() == [0.5, 0, 1, 0.5]
    assert np.array_equal(rows[1, 4:].reshape(16, 16, 3), pixels[:16, 16:])


def test_regions_are_computed_once_and_an_interrupted_pass_goes_on(pictures, computed, capsys, monkeypatch):
    monkeypatch.setattr(regions, "_REPORT_SECONDS", -1)
    computed.stop_at = "4.png"
    with pytest.raises(SystemExit):
        Gallery(pictures, PATCHES, "cpu")
    computed.stop_at = None
    gallery = Gallery(pictures, PATCHES, "cpu")
    Gallery(pictures[::-2], PATCHES, "cpu")
    assert computed == [f"{number}.png" for number in range(6)]
    said = capsys.readouterr().err
    assert "Regions of pictures: 3 of 6" in said and "2 pictures, once; 4 more are cached" in said
    assert [gallery[picture][0, 4:7].tolist() for picture in pictures[3:]] == [
        [255, 0, 0],
        [0, 128, 0],
        [0, 0, 255],
    ]
    assert not gallery[pictures[0]].flags.writeable  # mapped from the disk
    assert len(Gallery(pictures, QuestionData(regions="patches"), "cpu")[pictures[0]]) == 16


def test_a_damaged_shard_is_computed_again(pictures, computed, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "_SHARD_BYTES", 10_000)  # two pictures
    before = [np.array(Gallery(pictures, PATCHES, "cpu")[picture]) for picture in pictures]
    os.truncate(sorted(tmp_path.glob("cache/regions/*/*.f16"))[1], 100)
    gallery = Gallery(pictures, PATCHES, "cpu")
    assert computed[6:] == ["2.png", "3.png"]
    assert np.array_equal(before, [gallery[picture] for picture in pictures])


def test_every_corrupt_picture_is_named_and_the_good_ones_are_kept(pictures, computed):
    pictures[1].path.write_bytes(b"<html>")
    pictures[2].path.write_bytes(pictures[2].path.read_bytes()[:60])
    with pytest.raises(
        UserError, match=r"2 pictures cannot be read:\n.*1\.png is not a picture.*\n.*2\.png is cut off"
    ):
        Gallery(pictures, PATCHES, "cpu")
    Gallery(pictures[3:], PATCHES, "cpu")
    assert len(computed) == 6


def tsv_line(name, features=FEATURES, boxes=BOXES):
    fields = [
        name,
        200,
        100,
        len(boxes),
        *(base64.b64encode(array.tobytes()).decode() for array in (boxes, features)),
    ]
    return "\t".join(map(str, fields)) + "\r\n"


def from_features(tmp_path, names=("COCO_val2014_000000000042.jpg",), **settings):
    images = [Stored(tmp_path / name) for name in names]
    gallery = Gallery(images, QuestionData(features=str(tmp_path / "given"), **settings), "cpu")
    return [gallery[image] for image in images]


@pytest.fixture
def given(tmp_path):
    (tmp_path / "given").mkdir()
    return tmp_path / "given"


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("42.npz", {"features": FEATURES, "boxes": EXPECTED[:, :4]}),
        ("000000000042.npz", {"x": FEATURES, "bbox": BOXES, "image_w": 200, "image_h": 100}),
        (
            "COCO_val2014_000000000042.jpg.npz",
            {"x": FEATURES.T, "bbox": BOXES, "image_w": 200, "image_h": 100},
        ),
        (
            "all.npz",
            {
                "image_ids": [7, 42],
                "features": [-FEATURES, FEATURES],
                "boxes": [BOXES] * 2,
                "width": [9, 200],
                "height": [9, 100],
            },
        ),
    ],
)
def test_npz_layouts(tmp_path, given, name, arrays):
    np.savez(given / name, **arrays)
    assert np.array_equal(from_features(tmp_path)[0], EXPECTED)
    assert np.array_equal(from_features(tmp_path, max_regions=2)[0], EXPECTED[:2])


def test_tsv_layouts(tmp_path, given):
    (given / "a.tsv").write_text("image_id\timage_w\n" + tsv_line(7, -FEATURES) + tsv_line(42))
    name, width, height, *rest = tsv_line("COCO_val2014_000000000043").split("\t")
    (given / "b.tsv.0").write_text("\t".join([name, height, width, "", "", "", "", *rest]))
    assert np.array_equal(from_features(tmp_path, ["42.jpg", "43.jpg"]), [EXPECTED] * 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tsv_line(7), "has no regions for the image 42"),
        (tsv_line(7) + tsv_line(42, FEATURES[:0], BOXES[:0]), r"a\.tsv:2: the image 42 has no regions"),
        (tsv_line(42)[:-9], "the image 42 is cut off or damaged"),
        (tsv_line(42, FEATURES * np.float32(1e9)), "NaN, infinite or beyond 65,504"),
        ("42\t1\t2", "has 3 fields"),
        ({"features": FEATURES[:0], "boxes": BOXES[:0]}, "the image 42 has no regions"),
        ({"features": FEATURES, "boxes": BOXES}, "boxes in pixels, but no image_w"),
        ({"features": FEATURES, "boxes": BOXES[:2]}, r"features of shape \[3, 5\] and boxes of \[2, 4\]"),
        ({"features": FEATURES}, "has no array 'boxes', only features"),
    ],
)
def test_faults_in_features(tmp_path, given, content, message):
    np.savez(given / "42.npz", **content) if isinstance(content, dict) else (given / "a.tsv").write_text(
        content
    )
    with pytest.raises(UserError, match=message):
        from_features(tmp_path)


def test_a_pickle_among_the_features_is_not_loaded(tmp_path, given):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(given / "42.npz", features=np.array([Trap()]), boxes=BOXES)
    with pytest.raises(UserError, match="holds pickled objects"):
        from_features(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_features_need_no_pictures_and_may_differ_in_count_but_not_in_width(tmp_path, given):
    (given / "a.tsv").write_text(
        tsv_line("cat") + tsv_line("dog", FEATURES[:1], BOXES[:1]) + tsv_line("cow", BOXES)
    )
    rows = [{"image": f"{name}.jpg", "question": "?", "answer": name} for name in ("cat", "dog", "cow")]
    settings = {"data.features": str(given), "data.valid_fraction": 0}
    recipe = prepared(tmp_path, {"data.train": write_lines(tmp_path / "a.jsonl", rows[:2]), **settings})
    inputs = recipe.batch(recipe.draw("train", 0), None).inputs
    assert inputs["regions"].shape == (6, 3, 9) and set(inputs["has_region"].sum(1)) == {1, 3}
    with pytest.raises(
        UserError, match="the image cow has 4 features per region, but the other images have 5"
    ):
        prepared(tmp_path, {"data.train": write_lines(tmp_path / "a.jsonl", rows), **settings})


def test_the_mean_in_a_box_weighs_cells_by_area():
    cells = torch.tensor([[[1.0, 2], [3, 4]]])
    boxes = torch.tensor([[0, 0, 1, 1], [0.6, 0.1, 0.7, 0.2], [0.25, 0.5, 1, 1]])
    assert vision.box_means(cells, boxes)[:, 0].tolist() == pytest.approx([2.5, 2, (3 + 2 * 4) / 3])


def test_timms_names_become_those_of_transformers_resnet():
    names = [
        "conv1.weight",
        "bn1.bias",
        "layer1.0.conv3.weight",
        "layer4.2.bn1.bias",
        "layer2.0.downsample.1.bias",
    ]
    assert [vision._resnet_name(f"model.{name}").removeprefix("model.") for name in names] == [
        "embedder.embedder.convolution.weight",
        "embedder.embedder.normalization.bias",
        "encoder.stages.0.layers.0.layer.2.convolution.weight",
        "encoder.stages.3.layers.2.layer.0.normalization.bias",
        "encoder.stages.1.layers.0.shortcut.normalization.bias",
    ]


@pytest.mark.slow
def test_small_networks_give_what_transformers_computes(tmp_path, capsys):
    import transformers

    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 12, 16], "depths": [1] * 4}
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).eval()
    small = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 6, "init_std": 0.3}
    backbone = transformers.ResNetConfig(**sizes, out_indices=[1, 2, 3, 4])
    detr = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, **small)
    ).eval()
    resnet.save_pretrained(tmp_path / "resnet")
    detr.save_pretrained(tmp_path / "detr")
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    inputs = torch.tensor(scaled).float().permute(2, 0, 1)[None]

    def ours(method, model, **settings):
        data = QuestionData(regions=method, vision_model=str(tmp_path / model), image_size=64, **settings)
        return torch.tensor(open_extractor(data, "cpu")(Stored(tmp_path / "a.png"))).float()

    def same(found, expected):
        torch.testing.assert_close(found, expected, atol=3e-3, rtol=2e-3)

    with torch.no_grad():
        cell, detected = resnet.resnet(inputs).last_hidden_state[0, :, 0, 1], detr(inputs)
    same(ours("grid", "resnet")[1], torch.cat([torch.tensor([0.5, 0, 1, 0.5]), torch.layer_norm(cell, [16])]))
    best = detected.logits[0].softmax(-1)[:, :-1].amax(-1).argmax()
    x, y, width, height = detected.pred_boxes[0, best].tolist()
    found = ours("detector", "detr", max_regions=4, min_score=0)
    assert found.shape == (4, 4 + 32 + 12)
    same(
        found[0, :4], torch.tensor([x - width / 2, y - height / 2, x + width / 2, y + height / 2]).clamp(0, 1)
    )
    same(found[0, 4:36], torch.layer_norm(detected.last_hidden_state[0, best], [32]))
    assert ours("detector", "detr", min_score=0.99999999)[:, :4].tolist() == [[0, 0, 1, 1]]
    assert "the detector finds no regions in" in capsys.readouterr().err
    with pytest.raises(UserError, match="is not a DETR"):
        ours("detector", "resnet")
    settings = {"data.regions": "grid", "data.vision_model": str(tmp_path / "resnet")}
    assert prepared(tmp_path, {"data.train": json_lines(tmp_path, 2), **settings}).design.feature_width == 16

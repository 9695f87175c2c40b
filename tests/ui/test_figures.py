"""`plot` to a file: its texts, size and range."""

from xml.etree import ElementTree

import pytest
from PIL import Image

from runyard.base.errors import UserError

from support.results import Lab


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    for method, start in (("base", 100), ("_our$s$", 50)):
        for seed in (1, 2):
            lab.add({"method": method, "seed": seed}, [{"loss": start - step + seed} for step in range(40)])
    return lab


def texts_of(lab, path, *words):
    lab("plot", "1-4", "--seeds", "-o", path, *words)
    return [element.text for element in ElementTree.parse(path).findall(".//{*}text")]


@pytest.mark.slow
def test_a_figure_has_the_texts_and_the_range_that_were_asked_for(lab, tmp_path):
    path = tmp_path / "a.svg"
    assert {"loss", "step", "mean and range over seeds"} <= set(texts_of(lab, path))
    words = [
        "--title",
        "T",
        "--xlabel",
        "X",
        "--ylabel",
        "Y",
        "--legend",
        "by {method}",
        "--legend-title",
        "L",
    ]
    texts = texts_of(lab, path, *words, "--xlim", "10:20", "--ylim", "200:300")
    assert {text for text in texts if not text.isdecimal()} == {"T", "X", "Y", "L", "by base", "by _our$s$"}
    ticks = [int(text) for text in texts if text.isdecimal()]
    assert {10, 20, 200, 300} <= set(ticks) and all(10 <= tick <= 20 or 200 <= tick <= 300 for tick in ticks)
    assert texts_of(lab, path, "--label", "One", "--label", "Two")[-2:] == ["One", "Two"]


@pytest.mark.slow
def test_a_figure_has_its_size_and_a_pdf_has_fonts_that_publishers_take(lab, tmp_path):
    for name in ("a.pdf", "b.pdf", "a.png"):
        lab("plot", "1-4", "--size", "3x2" if name.endswith("pdf") else "10.16x5.08cm", "-o", tmp_path / name)
    content = (tmp_path / "a.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 216 144 ]" in content and b"/FontFile2" in content and b"/Type3" not in content
    assert content == (tmp_path / "b.pdf").read_bytes()
    assert Image.open(tmp_path / "a.png").size == pytest.approx((1200, 600), abs=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--size 800x600", "inches"),
        ("--size big", "3.3x2.5"),
        ("--xlim 5", "0:1000"),
        ("--ylim 2:nan", "lower number"),
        ("--ylim 0:1 --log", "above 0"),
        ("--label one", "one --label for each line"),
        ("--legend methd", "Did you mean 'method'?"),
    ],
)
def test_a_wrong_figure_is_refused_and_not_written(lab, tmp_path, words, reason):
    with pytest.raises(UserError, match=reason):
        lab("plot", "1-4", "-o", tmp_path / "a.pdf", *words.split())
    assert not (tmp_path / "a.pdf").exists()

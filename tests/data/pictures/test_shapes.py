"""The drawn shapes, and the checker that judges pictures of them."""

import dataclasses

import numpy as np
import pytest
from PIL import Image, ImageDraw

from runyard.data.pictures.read import load_square
from runyard.data.pictures.shapes import (
    COLOURS,
    HELD_OUT,
    KINDS,
    PAIRS,
    RELATIONS,
    Prompt,
    Scene,
    Shape,
    scene_at,
)
from runyard.data.pictures.shapes_checker import find_shapes, shows

SCENES = [scene_at(index, seed=3, pairs=PAIRS) for index in range(120)]
RED_CIRCLE = Prompt.parse("a red circle")


def sketch(*strokes):
    """Drawn by Pillow, so not by the code that the checker compares with."""
    image = Image.new("RGB", (128, 128), "white")
    for method, points, colour in strokes:
        getattr(ImageDraw.Draw(image), method)(points, fill=colour)
    return np.array(image)


def test_every_drawn_scene_shows_its_caption_even_through_noise():
    generator = np.random.default_rng(0)
    for index, scene in enumerate(SCENES):
        picture = scene.draw((32, 48, 64)[index % 3])
        noisy = (picture + generator.normal(0, 6, picture.shape)).clip(0, 255).astype(np.uint8)
        assert Prompt.parse(str(scene.prompt)) == scene.prompt
        assert shows(picture, scene.prompt) and shows(noisy, scene.prompt), scene


def test_any_one_wrong_word_fails():
    for scene in SCENES[:24]:
        picture, (pairs, relation) = scene.draw(), dataclasses.astuple(scene.prompt)
        wrong = [Prompt(pairs[:1]), Prompt(pairs[1:])] if relation else [Prompt(pairs * 2, "above")]
        wrong += [Prompt(pairs, other) for other in RELATIONS if relation and pairs[0] != pairs[1]]
        for place, (colour, kind) in enumerate(pairs):
            others = [*((other, kind) for other in COLOURS), *((colour, other) for other in KINDS)]
            wrong += [Prompt((*pairs[:place], other, *pairs[place + 1 :]), relation) for other in others]
        assert [prompt for prompt in wrong if prompt != scene.prompt and shows(picture, prompt)] == []


def test_pictures_from_another_painter():
    circle, square = (
        ("ellipse", (40, 4, 92, 56), (230, 20, 20)),
        ("rectangle", (36, 72, 84, 120), (20, 60, 230)),
    )
    for caption, right in {
        "a red circle above a blue square": True,
        "a blue square below a red circle": True,
        "a blue square above a red circle": False,
        "a blue circle above a red square": False,
        "a red circle right of a blue square": False,
    }.items():
        assert shows(sketch(circle, square), Prompt.parse(caption)) == right
    triangle, dot = (
        ("polygon", [(30, 36), (4, 88), (56, 88)], "black"),
        ("ellipse", (70, 40, 118, 88), "black"),
    )
    assert shows(sketch(triangle, dot), Prompt.parse("a black triangle left of a black circle"))


CIRCLE = ("ellipse", (30, 30, 82, 82), COLOURS["red"])


@pytest.mark.parametrize(
    "strokes",
    [
        [],
        [("rectangle", (0, 0, 128, 128), COLOURS["red"])],
        [("ellipse", (4, 4, 124, 124), COLOURS["red"])],
        [("ellipse", (50, 50, 70, 70), COLOURS["red"])],
        [("ellipse", (20, 40, 100, 84), COLOURS["red"])],
        [("polygon", [(30, 30), (82, 30), (56, 82)], COLOURS["red"])],
        [("ellipse", CIRCLE[1], (255, 140, 0))],
        [("ellipse", CIRCLE[1], (240, 150, 150))],
        [CIRCLE, ("ellipse", (44, 44, 68, 68), "white")],
        [CIRCLE, ("rectangle", (28, 28, 84, 50), "white")],
        [CIRCLE, ("ellipse", (44, 44, 68, 68), COLOURS["blue"])],
        [CIRCLE, ("rectangle", (100, 100, 111, 111), "black")],
    ],
    ids="blank filled huge dot oval upside-down orange pale ring cut two-colours litter".split(),
)
def test_what_is_no_clean_shape_fits_no_prompt(strokes):
    assert shows(sketch(CIRCLE), RED_CIRCLE)
    assert not find_shapes(sketch(*strokes))


def test_noise_touching_shapes_and_a_third_shape_fail():
    assert find_shapes(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)) is None
    places = [(0.25, 0.25), (0.25, 0.75), (0.75, 0.75), (0.25, 0.62)]
    top, bottom, third, touching = (Shape("red", "square", x, y, 0.2) for x, y in places)
    prompt = Prompt.parse("a red square above a red square")
    scenes = [(top, bottom), (top, touching), (top, bottom, third)]
    assert [shows(Scene(shapes).draw(), prompt) for shapes in scenes] == [True, False, False]


@pytest.mark.slow
def test_the_command_draws_a_repeatable_set_without_the_held_out_pairs(runyard):
    runyard("data", "shapes", "a", "--count", 200)
    runyard("data", "shapes", "b", "--count", 200, "--size", 64, "--all-pairs")
    for name, size, expected in (("a", 32, set(PAIRS) - set(HELD_OUT)), ("b", 64, set(PAIRS))):
        files = sorted((runyard.project / name).glob("*.txt"))
        prompts = [Prompt.parse(file.read_text().strip()) for file in files]
        assert {pair for prompt in prompts for pair in prompt.pairs} == expected
        assert sum(prompt.relation is not None for prompt in prompts) == 100
        assert Image.open(files[7].with_suffix(".png")).size == (size, size)
        assert shows(load_square(files[7].with_suffix(".png"), size), prompts[7])
    assert (load_square(runyard.project / "a/000009.png", 32) == scene_at(9).draw()).all()
    assert "exists and is not an empty folder" in runyard.refuses("data", "shapes", "a")

"""Captioned pictures of one or two coloured shapes, for runs that have no data. Loads without torch."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runyard.data.order import derive_seed
from runyard.data.pictures.read import Pixels, png_bytes

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (240, 215, 20),
    "purple": (150, 40, 180),
    "black": (20, 20, 20),
}
KINDS = ("circle", "square", "triangle", "cross")
RELATIONS = {"above": (0, -1), "below": (0, 1), "left of": (-1, 0), "right of": (1, 0)}  # y points down

Pair = tuple[str, str]
"""A colour and a kind."""

PAIRS: tuple[Pair, ...] = tuple(itertools.product(COLOURS, KINDS))
HELD_OUT = (("purple", "circle"), ("green", "square"), ("blue", "triangle"), ("yellow", "cross"))
USUAL = tuple(pair for pair in PAIRS if pair not in HELD_OUT)

# In 32nds of a picture's side:
_SIDE, _RADII, _STRIDE, _GAP, _SIDEWAYS = 32, (6, 7), 2, 2, 4
_SUBPIXELS = 4
_PAIR = rf"a ({'|'.join(COLOURS)}) ({'|'.join(KINDS)})"
_CAPTION = re.compile(rf"{_PAIR}(?: ({'|'.join(RELATIONS)}) {_PAIR})?")


@dataclass(frozen=True)
class Shape:
    """Lengths are shares of the picture's side, from its top left corner."""

    colour: str
    kind: str
    x: float  # of the middle of its bounding box
    y: float
    radius: float  # half of that box's side

    @property
    def pair(self) -> Pair:
        return self.colour, self.kind


@dataclass(frozen=True)
class Prompt:
    pairs: tuple[Pair, ...]  # one or two
    relation: str | None = None  # of the first to the second

    def __str__(self) -> str:
        return f" {self.relation} ".join(f"a {colour} {kind}" for colour, kind in self.pairs)

    @classmethod
    def parse(cls, caption: str) -> "Prompt | None":
        if (found := _CAPTION.fullmatch(caption)) is None:
            return None
        first, second = (found[1], found[2]), (found[4], found[5])
        return cls((first, second), found[3]) if found[3] else cls((first,))


@dataclass(frozen=True)
class Scene:
    shapes: tuple[Shape, ...]  # one or two, which never touch

    @property
    def relation(self) -> str | None:
        """Where the first shape is, seen from the second: the direction in which they are furthest apart."""
        if len(self.shapes) != 2:
            return None
        across, down = self.shapes[0].x - self.shapes[1].x, self.shapes[0].y - self.shapes[1].y
        return max(RELATIONS, key=lambda name: RELATIONS[name][0] * across + RELATIONS[name][1] * down)

    @property
    def prompt(self) -> Prompt:
        return Prompt(tuple(shape.pair for shape in self.shapes), self.relation)

    def draw(self, size: int = _SIDE) -> Pixels:
        picture = np.full((size, size, 3), 255.0)
        for shape in self.shapes:
            covered = coverage(shape.kind, shape.x, shape.y, shape.radius, size)
            picture += covered[..., None] * (np.array(COLOURS[shape.colour]) - 255.0)
        return picture.round().astype(np.uint8)


def prompt_at(
    index: int, seed: int = 0, pairs: Sequence[Pair] = USUAL, one_of: Sequence[Pair] = ()
) -> Prompt:
    """Of one shape at an even index and two at an odd one. With `one_of`, one shape comes from there."""
    generator = np.random.default_rng(derive_seed(seed, "prompt", index))
    pools = [one_of or pairs, pairs][: 1 + index % 2]
    chosen = [pool[int(generator.integers(len(pool)))] for pool in pools]
    if len(chosen) == 1:
        return Prompt(tuple(chosen))
    relation = list(RELATIONS)[generator.integers(len(RELATIONS))]
    return Prompt(tuple(chosen[:: generator.choice([1, -1])]), relation)


def scene_at(index: int, seed: int = 0, pairs: Sequence[Pair] = USUAL) -> Scene:
    """The scene with this number in an endless set."""
    return arrange(prompt_at(index, seed, pairs), derive_seed(seed, "scene", index))


def arrange(prompt: Prompt, seed: int) -> Scene:
    """A scene that shows the prompt, with sizes and places drawn at random."""
    generator = np.random.default_rng(seed)
    radii = tuple(_RADII[index] for index in generator.integers(len(_RADII), size=len(prompt.pairs)))
    layouts = _layouts(radii, prompt.relation)
    places = layouts[generator.integers(len(layouts))]
    return Scene(
        tuple(
            Shape(*pair, x / _SIDE, y / _SIDE, radius / _SIDE)
            for pair, (x, y), radius in zip(prompt.pairs, places, radii, strict=True)
        )
    )


def shape_files(
    count: int, size: int = _SIDE, seed: int = 0, pairs: Sequence[Pair] = USUAL
) -> Iterator[tuple[str, bytes]]:
    """The names and contents of each picture's PNG file and of its caption's."""
    for index in range(count):
        scene = scene_at(index, seed, pairs)
        yield f"{index:06d}.png", png_bytes(scene.draw(size))
        yield f"{index:06d}.txt", f"{scene.prompt}\n".encode()


def coverage(kind: str, x: float, y: float, radius: float, size: int) -> NDArray[np.float64]:
    """The share of each pixel that the shape covers, (size, size)."""
    points = (np.arange(size * _SUBPIXELS) + 0.5) / (size * _SUBPIXELS)
    across, down = np.abs((points[None, :] - x) / radius), (points[:, None] - y) / radius
    inside = (across <= 1) & (np.abs(down) <= 1)
    if kind == "circle":
        inside &= across**2 <= 1 - down**2
    elif kind == "triangle":
        inside &= across <= (down + 1) / 2
    elif kind == "cross":
        inside &= (across <= 1 / 3) | (np.abs(down) <= 1 / 3)
    rows = inside.reshape(size, _SUBPIXELS, -1).sum(1, dtype=np.uint8)
    return rows.reshape(size, size, _SUBPIXELS).sum(2) / _SUBPIXELS**2


@functools.cache
def _layouts(radii: tuple[int, ...], relation: str | None) -> list[tuple[tuple[int, int], ...]]:
    """Every way to place shapes of these radii."""
    steps = [[at for at in range(0, _SIDE, _STRIDE) if radius <= at <= _SIDE - radius] for radius in radii]
    layouts = list(itertools.product(*(list(itertools.product(own, own)) for own in steps)))
    if relation is None:
        return layouts
    right, down = RELATIONS[relation]
    return [
        ((x, y), (other_x, other_y))
        for (x, y), (other_x, other_y) in layouts
        if (x - other_x) * right + (y - other_y) * down >= sum(radii) + _GAP
        and abs((x - other_x) * down + (y - other_y) * right) <= _SIDEWAYS
    ]

"""Decides by fixed rules whether a picture shows a prompt about shapes. Loads without torch."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runyard.data.pictures.read import Pixels
from runyard.data.pictures.shapes import COLOURS, KINDS, Prompt, Scene, Shape, coverage

Mask = NDArray[np.bool_]

_SIZE = 32  # pictures are judged at this size
_INKED = 100  # a pixel whose darkest channel is this far below white belongs to a blob
_SPECK = 3  # pixels; a blob up to this size is overlooked
_COLOUR_DISTANCE = 70  # in RGB; the two nearest colours are 130 apart
_PURITY = 0.9  # the share of a blob's pixels that must have its colour
_OVERLAP = 0.85  # intersection over union with the ideal shape; a circle on a square of its area has 0.83
_RADII = (4 / _SIZE, 10 / _SIZE)
_INKS = 255.0 - np.array(list(COLOURS.values()))


def shows(picture: Pixels, prompt: Prompt) -> bool:
    """Whether the picture holds the prompt's shapes in their colours and order, and nothing else."""
    shapes = find_shapes(picture)
    return shapes is not None and prompt in (Scene(shapes).prompt, Scene(shapes[::-1]).prompt)


def find_shapes(picture: Pixels) -> tuple[Shape, ...] | None:
    """None if the picture has a blob that is no shape of one colour."""
    ink = 255.0 - np.asarray(Image.fromarray(picture).resize((_SIZE, _SIZE), Image.Resampling.BOX))
    shapes = []
    for blob in _blobs(ink.max(-1) > _INKED):
        if blob.sum() > _SPECK:
            if (shape := _recognize(ink, blob)) is None:
                return None
            shapes.append(shape)
    return tuple(shapes)


def _recognize(ink: NDArray[np.float64], blob: Mask) -> Shape | None:
    index = int(np.linalg.norm(_INKS - np.median(ink[blob], axis=0), axis=1).argmin())
    own = _INKS[index]
    covered = (ink @ own / (own @ own)).clip(0, 1)  # an edge pixel is a paler form of the colour
    errors = np.linalg.norm(ink - covered[..., None] * own, axis=-1)
    if (errors[blob] < _COLOUR_DISTANCE).mean() < _PURITY:
        return None
    covered *= _grown(blob)
    area, x, y = _moments(covered)
    fits = []
    for kind in KINDS:
        unit_area, drop = _proportions(kind)
        radius = (area / unit_area) ** 0.5
        ideal = coverage(kind, x, y - drop * radius, radius, _SIZE)
        overlap = np.minimum(ideal, covered).sum() / np.maximum(ideal, covered).sum()
        fits.append((overlap, Shape(list(COLOURS)[index], kind, x, y - drop * radius, radius)))
    overlap, shape = max(fits, key=lambda fit: fit[0])
    return shape if overlap >= _OVERLAP and _RADII[0] <= shape.radius <= _RADII[1] else None


def _moments(covered: NDArray[np.float64]) -> tuple[float, float, float]:
    """The area and the centre of mass."""
    places, total = (np.arange(len(covered)) + 0.5) / len(covered), covered.sum()
    return total / covered.size, covered.sum(0) @ places / total, covered.sum(1) @ places / total


@functools.cache
def _proportions(kind: str) -> tuple[float, float]:
    """At a radius of 1: the area, and how far the centre of mass lies below the middle."""
    area, _, y = _moments(coverage(kind, 0.5, 0.5, 0.5, 48))
    return 4 * area, 2 * y - 1


def _blobs(inked: Mask) -> Iterator[Mask]:
    while inked.any():
        blob = np.zeros_like(inked)
        blob.flat[inked.argmax()] = True
        while (larger := _grown(blob) & inked).sum() > blob.sum():
            blob = larger
        yield blob
        inked = inked & ~blob


def _grown(mask: Mask) -> Mask:
    grown = mask.copy()
    grown[1:] |= mask[:-1]
    grown[:-1] |= mask[1:]
    grown[:, 1:] |= mask[:, :-1]
    grown[:, :-1] |= mask[:, 1:]
    return grown
